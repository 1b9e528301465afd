// HSTU: attention with SiLU in place of softmax, over sequences packed end to end. docs/hstu.md
// has the formulas.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` reads only the inputs' descriptions, so the outputs may be set after it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/backend.hpp"
#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::hstu {

inline constexpr double kBucketDivisor = 0.301;
inline constexpr int kMaxHeadSize = 256;

// A learned bias by time gap and by distance, the same for every head. Either term may be absent.
struct RelativeBias {
  std::optional<Input> time_weights = std::nullopt;      // [K + 1]
  std::optional<Input> timestamps = std::nullopt;        // [total]
  std::optional<Input> query_timestamps = std::nullopt;  // [rows of q]; by default their events'.
  std::optional<Input> position_weights = std::nullopt;  // [2 P - 1]
  double bucket_divisor = kBucketDivisor;
};

// Offsets and counts are int32 or int64. Timestamps may also be float64, and are rounded down.
struct AttentionArgs {
  Input q = {};            // [total, H, Dqk]; fewer rows with `q_offsets`
  Input k = {};            // [total, Hk, Dqk]; Hk divides H
  Input v = {};            // [total, Hk, Dv]
  Input seq_offsets = {};  // [B + 1]
  Output out = {};         // [rows of q, H, Dv]
  std::int64_t max_seq_len = 0;
  double alpha = 1.0;
  std::optional<double> scale = std::nullopt;  // By default 1 / max_seq_len.
  bool causal = true;
  // In place of `scale`: float32, one value or one for each row of q.
  std::optional<Input> scale_tensor = std::nullopt;
  std::optional<Input> num_targets = std::nullopt;  // [B]
  std::int64_t max_attn_len = 0;
  std::int64_t min_full_attn_seq_len = 0;
  std::int64_t contextual_seq_len = 0;
  std::optional<Input> q_offsets = std::nullopt;    // [B + 1]
  std::optional<Input> seq_lengths = std::nullopt;  // [B]
  std::optional<Input> bias = std::nullopt;         // [B or 1, H or 1, max_seq_len, max_seq_len]
  std::optional<Input> mask = std::nullopt;         // The same; may be boolean.
  RelativeBias relative_bias = {};
  std::optional<Input> num_contexts = std::nullopt;  // [B], in place of `contextual_seq_len`
  std::int64_t target_group_size = 1;
  std::optional<Input> key_ranges = std::nullopt;  // [rows of q, R, 2]
  std::optional<Input> q_lengths = std::nullopt;   // [B], the rows in use of each slot of q
  double bias_scale = 1.0;
};

// Each gradient has the shape and type of what it belongs to.
struct AttentionBackwardArgs {
  AttentionArgs forward = {};  // Its `out` is not used.
  Input grad_out = {};
  Output grad_q = {};  // These three may have any row stride.
  Output grad_k = {};
  Output grad_v = {};
  std::optional<Output> grad_bias = std::nullopt;  // Leaving it out saves a pass.
  std::optional<Output> grad_time_weights = std::nullopt;
  std::optional<Output> grad_position_weights = std::nullopt;
};

// A sequence is its cached items, which lie in pages, and then its new rows of q, k and v.
struct PagedAttentionArgs {
  // Its `q_offsets` delimit the new rows. It has no `seq_offsets`, `seq_lengths`, `q_lengths`,
  // `bias` or `mask`.
  AttentionArgs attention = {};
  // Pages may have any strides, and are written only with `append`.
  Output k_pages = {};                                   // [pages, page_size, Hk, Dqk]
  Output v_pages = {};                                   // [pages, page_size, Hk, Dv]
  Input page_table = {};                                 // [B, the most pages of a sequence]
  std::optional<Input> cached_lengths = std::nullopt;    // [B]
  bool append = true;                                    // Stores the new rows but the targets.
  std::optional<Output> timestamp_pages = std::nullopt;  // [pages, page_size], int64
  // [Hk], float32: what a value in pages of float8_e4m3fn is multiplied by.
  std::optional<Input> k_scale = std::nullopt;
  std::optional<Input> v_scale = std::nullopt;
  bool target_aware = true;  // If false, `num_targets` decides only what is stored.
  // Together in place of `cached_lengths`, for pages that already hold the new rows but the
  // targets. `page_table` is then one vector, in which `page_offsets` delimit the sequences.
  std::optional<Input> page_offsets = std::nullopt;       // [B + 1]
  std::optional<Input> last_page_lengths = std::nullopt;  // [B]
  bool saturate = true;  // If false, a new value that is too large for FP8 is a bad value.
};

// Here timestamps may also be float32, and keep their fractions.
struct TimeBiasArgs {
  Input weights = {};     // [K + 1, layers]
  Input timestamps = {};  // [B, S]
  Output out = {};        // [layers, B, repeat S, repeat S], of the weights' type
  double bucket_divisor = kBucketDivisor;
  std::int64_t repeat = 1;
};

struct TimeBiasBackwardArgs {
  TimeBiasArgs forward = {};  // Its `out` is not used.
  Input grad_out = {};
  Output grad_weights = {};
};

struct TimeBucketsArgs {
  Input timestamps = {};           // [B, S]
  Output out = {};                 // [B, S, S], int32
  std::int64_t num_buckets = 128;  // K, the last bucket.
  double bucket_divisor = kBucketDivisor;
};

// The time bias's backward for callers who have kept the buckets.
struct SumByBucketArgs {
  Input terms = {};    // [layers, B, repeat S, repeat S]
  Input buckets = {};  // [B, S, S], from 0 to count - 1
  Output sums = {};    // [layers, count], float32
  std::int64_t count = 0;
  std::int64_t repeat = 1;
};

// out[i] = scale * sum over visible j of mask[i, j] silu(alpha q[i].k[j] + the biases) v[j]
void attention(const AttentionArgs& args, const Context& context);
std::size_t workspace_bytes(const AttentionArgs& args);

void attention_backward(const AttentionBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const AttentionBackwardArgs& args);

// The new rows of `attention` on the whole sequences.
void paged_attention(const PagedAttentionArgs& args, const Context& context);
std::size_t workspace_bytes(const PagedAttentionArgs& args);

// out[l, b, i, j] = weights[bucket(timestamps[b, i / repeat] - timestamps[b, j / repeat]), l]
void time_bias(const TimeBiasArgs& args, const Context& context);
std::size_t workspace_bytes(const TimeBiasArgs& args);

void time_bias_backward(const TimeBiasBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const TimeBiasBackwardArgs& args);

void time_buckets(const TimeBucketsArgs& args, const Context& context);
std::size_t workspace_bytes(const TimeBucketsArgs& args);

void sum_by_bucket(const SumByBucketArgs& args, const Context& context);
std::size_t workspace_bytes(const SumByBucketArgs& args);

// Which kernel these arguments get. Like `workspace_bytes`, it runs nothing and ignores the
// outputs.
KernelChoice choose_kernel(const AttentionArgs& args);
KernelChoice choose_kernel(const AttentionBackwardArgs& args);
KernelChoice choose_kernel(const PagedAttentionArgs& args);
KernelChoice choose_kernel(const TimeBiasArgs& args);
KernelChoice choose_kernel(const TimeBiasBackwardArgs& args);
KernelChoice choose_kernel(const TimeBucketsArgs& args);
KernelChoice choose_kernel(const SumByBucketArgs& args);

}  // namespace hyperfuse::hstu
