// The argument tables of HSTU's operators. core/argument_table.hpp explains them.
#pragma once

#include <algorithm>

#include "core/argument_table.hpp"
#include "core/check.hpp"
#include "hstu/cache_params.hpp"
#include "hstu/params.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

using table::make_operator, table::of_forward, table::optional_tensor, table::request,
    table::Setting, table::Tensor;

// Clamped, since no sequence is longer than kMaxCount.
inline int check_length(std::string_view argument, std::int64_t value) {
  check_at_least(argument, value, 0);
  return static_cast<int>(std::min(value, kMaxCount));
}

inline constexpr std::tuple kAttentionArguments{
    Tensor{"q", HF_MEMBER(q)},
    Tensor{"k", HF_MEMBER(k)},
    Tensor{"v", HF_MEMBER(v)},
    optional_tensor("bias", HF_MEMBER(bias)),
    optional_tensor("time_weights", HF_MEMBER(relative_bias.time_weights)),
    optional_tensor("position_weights", HF_MEMBER(relative_bias.position_weights)),
    Tensor{"seq_offsets", HF_MEMBER(seq_offsets)},
    optional_tensor("q_offsets", HF_MEMBER(q_offsets)),
    optional_tensor("seq_lengths", HF_MEMBER(seq_lengths)),
    optional_tensor("num_targets", HF_MEMBER(num_targets)),
    optional_tensor("mask", HF_MEMBER(mask)),
    optional_tensor("scale_tensor", HF_MEMBER(scale_tensor)),
    optional_tensor("timestamps", HF_MEMBER(relative_bias.timestamps)),
    optional_tensor("query_timestamps", HF_MEMBER(relative_bias.query_timestamps)),
    Setting{"max_seq_len", HF_MEMBER(max_seq_len)}.with({.symbolic = true}),
    Setting{"alpha", HF_MEMBER(alpha), HF_MEMBER(alpha), check_finite},
    Setting{"scale", HF_MEMBER(scale)},
    Setting{"causal", HF_MEMBER(causal), HF_MEMBER(masks.causal), check_bool},
    Setting{"max_attn_len", HF_MEMBER(max_attn_len), HF_MEMBER(masks.window), check_length}.with(
        {.symbolic = true}),
    Setting{"min_full_attn_seq_len", HF_MEMBER(min_full_attn_seq_len),
            HF_MEMBER(masks.min_full_attn_seq_len), check_length}
        .with({.symbolic = true}),
    Setting{"contextual_seq_len", HF_MEMBER(contextual_seq_len), HF_MEMBER(masks.context),
            check_length}
        .with({.symbolic = true}),
    Setting{"bucket_divisor", HF_MEMBER(relative_bias.bucket_divisor),
            HF_MEMBER(relative.bucket_divisor), check_positive},
};

inline constexpr auto kAttention = make_operator<AttentionArgs>(
    "hstu_attention", kAttentionArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kAttentionBackward = make_operator<AttentionBackwardArgs>(
    "hstu_attention_backward",
    std::tuple{
        Tensor{"grad_out", HF_MEMBER(grad_out)}, request<bool>("wants_bias", HF_MEMBER(grad_bias)),
        request<bool>("wants_time", HF_MEMBER(grad_time_weights)),
        request<bool>("wants_position", HF_MEMBER(grad_position_weights)), kAttentionArguments},
    std::tuple{Tensor{"grad_q", HF_MEMBER(grad_q)}, Tensor{"grad_k", HF_MEMBER(grad_k)},
               Tensor{"grad_v", HF_MEMBER(grad_v)},
               optional_tensor("grad_bias", HF_MEMBER(grad_bias)),
               optional_tensor("grad_time_weights", HF_MEMBER(grad_time_weights)),
               optional_tensor("grad_position_weights", HF_MEMBER(grad_position_weights))});

inline constexpr std::tuple kTimeBiasArguments{
    Tensor{"weights", HF_MEMBER(weights)},
    Tensor{"timestamps", HF_MEMBER(timestamps)},
    Setting{"bucket_divisor", HF_MEMBER(bucket_divisor)},
    Setting{"repeat", HF_MEMBER(repeat)},
};

inline constexpr auto kTimeBias = make_operator<TimeBiasArgs>(
    "hstu_time_bias", kTimeBiasArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kTimeBiasBackward = make_operator<TimeBiasBackwardArgs>(
    "hstu_time_bias_backward",
    std::tuple{Tensor{"grad_out", HF_MEMBER(grad_out)}, kTimeBiasArguments},
    std::tuple{Tensor{"grad_weights", HF_MEMBER(grad_weights)}});

inline constexpr auto kTimeBuckets =
    make_operator<TimeBucketsArgs>("hstu_time_buckets",
                                   std::tuple{Tensor{"timestamps", HF_MEMBER(timestamps)},
                                              Setting{"num_buckets", HF_MEMBER(num_buckets)},
                                              Setting{"bucket_divisor", HF_MEMBER(bucket_divisor)}},
                                   std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kSumByBucket = make_operator<SumByBucketArgs>(
    "hstu_sum_by_bucket",
    std::tuple{Tensor{"terms", HF_MEMBER(terms)}, Tensor{"buckets", HF_MEMBER(buckets)},
               Setting{"count", HF_MEMBER(count)}, Setting{"repeat", HF_MEMBER(repeat)}},
    std::tuple{Tensor{"sums", HF_MEMBER(sums)}});

inline constexpr auto kCacheRows = make_operator<CacheRowsArgs>(
    "hstu_cache_rows",
    std::tuple{Tensor{"lengths", HF_MEMBER(lengths)}, Tensor{"seq_offsets", HF_MEMBER(seq_offsets)},
               optional_tensor("num_targets", HF_MEMBER(num_targets)),
               optional_tensor("timestamps", HF_MEMBER(timestamps)),
               optional_tensor("query_timestamps", HF_MEMBER(query_timestamps)),
               Setting{"rows", HF_MEMBER(rows)}.with({.symbolic = true}),
               Setting{"capacity", HF_MEMBER(capacity)}.with({.symbolic = true}),
               Setting{"longest", HF_MEMBER(longest)}.with({.symbolic = true})},
    std::tuple{Tensor{"cache_rows", HF_MEMBER(cache_rows)},
               Tensor{"seq_lengths", HF_MEMBER(seq_lengths)},
               Tensor{"kept_lengths", HF_MEMBER(kept_lengths)},
               optional_tensor("times", HF_MEMBER(times))});

inline constexpr auto kOperators =
    std::tie(kAttention, kAttentionBackward, kTimeBias, kTimeBiasBackward, kTimeBuckets,
             kSumByBucket, kCacheRows);

}  // namespace hyperfuse::hstu
