// What the GPU kernels need beside a checked attention call.
#pragma once

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "gpu/exact_sums.hpp"
#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu {

// The weights at a distance and at the next.
struct alignas(8) WeightPair {
  float first, second;
};

// The same bias, laid out for the GPU kernels by tables.cuh. Weights are scaled by
// Silu::kUnit.
struct RelativeTables {
  static constexpr int kMargin = 136;  // How far GenericBias may read past a tile's first element.

  // By row, padded by kMargin. `query_times` is null if the queries use the keys' timestamps.
  std::int64_t* key_times = nullptr;
  std::int64_t* query_times = nullptr;
  BucketScale scale = {};
  // By bucket; null without the time term.
  float* edges = nullptr;
  float* time_weights = nullptr;
  // Position weights by n - m, padded by kMargin both ways: [0] for Q passes and [1] for KV passes.
  // Zeros without the position term.
  WeightPair* by_distance[2] = {};
  gpu::ExactSums time_sums = {}, position_sums = {};
};

// KeyRanges as [count, rows of q], likewise.
struct PackedKeyRanges {
  struct alignas(8) Bounds : Range {};

  Bounds* values = nullptr;
  std::int64_t rows = 0;

  HF_HOST_DEVICE Bounds& at(int row, int number) const { return values[number * rows + row]; }
};

// Hopper's special kernels leave these to the general mainloop.
inline bool has_ranges_or_shared_keys(const AttentionParams& problem) {
  return problem.key_ranges || problem.kv_heads < problem.heads;
}

// The types of a dense bias or mask that the kernels read.
inline void expect_entry_type(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::bfloat16:
    case DType::float16:
    case DType::float32:
      return;
    case DType::float64:
    case DType::int32:
    case DType::int64:
    case DType::float8_e4m3fn:
      break;
  }
  unexpected_dtype(dtype);
}

// Whether Hopper has a kernel that loads this call's dense bias as it loads q, k and v.
inline bool loads_bias_by_tma(const AttentionParams& problem) {
  constexpr int kUnit = kAlignment / 2;
  const DenseMatrices& bias = problem.bias;
  const auto suits = [](std::int64_t stride) {
    return stride >= 0 && stride % kUnit == 0 && stride < std::int64_t{1} << 39U;
  };
  const bool has_other_terms = has_ranges_or_shared_keys(problem) || problem.mask ||
                               problem.relative ||
                               (problem.is_backward && problem.scale.is_per_row());
  return bias && bias.dtype == problem.dtype && size_of(bias.dtype) == 2 && !has_other_terms &&
         !problem.batch.q_offsets && larger(problem.qk_size, problem.v_size) <= 128 &&
         problem.batch.longest <= kMaxCount && is_aligned(bias.data) && bias.key_stride == 1 &&
         bias.query_stride > 0 && suits(bias.query_stride) && suits(bias.head_stride) &&
         suits(bias.sequence_stride);
}

// Whether that kernel also stores the bias's gradient: no entry is shared, and its rows are
// aligned.
inline bool stores_grad_bias(const AttentionParams& problem) {
  const BiasGradient& grad = problem.grad_bias;
  return grad.values && loads_bias_by_tma(problem) && grad.sequences == problem.batch.sequences &&
         grad.heads == problem.heads && grad.size % (kAlignment / 2) == 0;
}

// Whether Hopper's work tiles have 128 columns of several heads, which share the relative bias.
inline bool shares_relative_bias(const AttentionParams& problem) {
  const int size = larger(problem.qk_size, problem.v_size);
  return bias_mode_of(problem) == BiasMode::relative && !problem.batch.q_offsets && size <= 64 &&
         !has_ranges_or_shared_keys(problem) && problem.heads % (size <= 32 ? 4 : 2) == 0;
}

inline constexpr int kMaxTf32HeadSize = 128;

// For an fp32 call on a GPU.
inline std::string_view why_not_tf32(const AttentionParams& problem) {
  if (!problem.allows_tf32)
    return "the faster kernels need bfloat16, float16, or tf32 to be allowed";
  const bool suits = bias_mode_of(problem) != BiasMode::dense && !problem.batch.page_table &&
                     !problem.batch.q_offsets && !has_ranges_or_shared_keys(problem) &&
                     larger(problem.qk_size, problem.v_size) <= kMaxTf32HeadSize;
  return suits
             ? ""
             : "the tf32 kernel takes head sizes up to 128, without pages, q_offsets, key_ranges, "
               "fewer key heads or a dense bias or mask";
}

// The longest sequence that Hopper's kernel for short ones takes, or 0. Past these lengths the
// mainloop's wgmma is faster.
constexpr int longest_short_sequence(int head_dim, bool is_backward, bool has_bias) {
  if (head_dim > 128 && is_backward && !has_bias) return 112;  // No more fits.
  if (head_dim > (has_bias ? 64 : 128)) return 0;
  if (has_bias || head_dim <= 32) return 256;
  if (is_backward) return 224;
  return head_dim <= 64 ? 208 : 144;
}

// The sequences that the mainloop leaves to a kernel of their own. The scheduler writes `state`.
struct ShortSequences {
  struct State {
    int short_rows, long_rows;  // In all the sequences of each kind.
    int work_tiles_taken;       // Starts at 0.
  };

  int longest = 0;
  State* state = nullptr;

  HF_HOST_DEVICE bool holds(const Sequence& sequence) const {
    return sequence.length > 0 && sequence.length <= longest;
  }
};

struct GpuAttentionParams : AttentionParams {
  RelativeTables tables = {};
  PackedKeyRanges packed_ranges = {};
  ShortSequences short_sequences = {};
};

// These come before and after either GPU back end. They queue nothing without a relative bias or
// key ranges.
GpuAttentionParams enqueue_tables(const AttentionParams& checked, Call& call);
void write_relative_gradients(const GpuAttentionParams& problem, Call& call);

namespace sm80 {
// These three compute the forward, or the gradients of q, k and v. The first two take 16-bit types
// and give the same bits, but `attend_long` takes no bias.
void attend_long(const GpuAttentionParams& problem, Call& call);
void attend_general(const GpuAttentionParams& problem, Call& call);
void attend_in_fp32(const GpuAttentionParams& problem, Call& call);
// The forward or the whole backward, with its own tables. Needs `why_not_tf32` to be empty.
void attend_in_tf32(const AttentionParams& checked, Call& call);
// Serves sm90 too.
void bias_backward(const GpuAttentionParams& problem, Call& call);
// Also appends.
void attend_paged(const AttentionParams& problem, Call& call);
}  // namespace sm80

// All but `attend_in_tf32` take 16-bit types. Each computes the forward, or the gradients of q, k
// and v.
namespace sm90 {
// Each bias mode has its own kernels, so that no call pays for what it does not use. Each is
// instantiated in its own file, to compile in parallel.
template <BiasMode kBiasMode>
void run_mainloop(const GpuAttentionParams& problem, Call& call);
// Needs `shares_relative_bias`.
void run_mainloop_in_head_groups(const GpuAttentionParams& problem, Call& call);
// Those two call it after their schedulers, which look for the short sequences.
void attend_short(const GpuAttentionParams& problem, Call& call);
void attend_in_tf32(const AttentionParams& checked, Call& call);
// Needs `loads_bias_by_tma`.
void attend_with_dense_bias(const GpuAttentionParams& problem, Call& call);
// Also appends.
void attend_paged(const AttentionParams& problem, Call& call);
}  // namespace sm90

}  // namespace hyperfuse::hstu
