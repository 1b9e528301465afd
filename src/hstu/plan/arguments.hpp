// The argument tables of HSTU's operators. core/argument_table.hpp explains them.
#pragma once

#include "core/argument_table.hpp"
#include "core/check.hpp"
#include "hstu/cache_params.hpp"
#include "hstu/params.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

using table::added_tensor, table::make_operator, table::of_forward, table::optional_tensor,
    table::request, table::Setting, table::Tensor;

// Clamped, since no sequence is longer than kMaxCount.
inline int check_length(std::string_view argument, std::int64_t value) {
  check_at_least(argument, value, 0);
  return clamp_position(value);
}

inline FastDivmod check_group_size(std::string_view argument, std::int64_t value) {
  check_at_least(argument, value, 1);
  return FastDivmod(clamp_position(value));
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
    Setting{"contextual_seq_len", HF_MEMBER(contextual_seq_len), HF_MEMBER(batch.context),
            check_length}
        .with({.symbolic = true}),
    Setting{"bucket_divisor", HF_MEMBER(relative_bias.bucket_divisor),
            HF_MEMBER(relative.bucket_divisor), check_positive},
    added_tensor("num_contexts", HF_MEMBER(num_contexts)),
    Setting{"target_group_size", HF_MEMBER(target_group_size), HF_MEMBER(masks.target_group),
            check_group_size}
        .with({.symbolic = true, .has_default = true}),
    added_tensor("key_ranges", HF_MEMBER(key_ranges)),
    added_tensor("q_lengths", HF_MEMBER(q_lengths)),
    Setting{"bias_scale", HF_MEMBER(bias_scale), HF_MEMBER(bias_scale), check_finite}.with(
        {.has_default = true}),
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

// PyTorch's schemas say what is written, so there is one operator for each value of `append`.
constexpr auto paged_attention_operator(std::string_view name, bool appends) {
  constexpr table::Traits kSymbolic{.symbolic = true};
  return make_operator<PagedAttentionArgs>(
      name,
      std::tuple{
          Tensor{"q", HF_MEMBER(attention.q)},
          Tensor{"k", HF_MEMBER(attention.k)},
          Tensor{"v", HF_MEMBER(attention.v)},
          Tensor{"q_offsets", HF_MEMBER(attention.q_offsets)},
          Tensor{"k_pages", HF_MEMBER(k_pages), {.in_place = appends}},
          Tensor{"v_pages", HF_MEMBER(v_pages), {.in_place = appends}},
          Tensor{"timestamp_pages",
                 HF_MEMBER(timestamp_pages),
                 {.optional = true, .in_place = appends}},
          Tensor{"page_table", HF_MEMBER(page_table)},
          optional_tensor("cached_lengths", HF_MEMBER(cached_lengths)),
          optional_tensor("page_offsets", HF_MEMBER(page_offsets)),
          optional_tensor("last_page_lengths", HF_MEMBER(last_page_lengths)),
          optional_tensor("k_scale", HF_MEMBER(k_scale)),
          optional_tensor("v_scale", HF_MEMBER(v_scale)),
          optional_tensor("time_weights", HF_MEMBER(attention.relative_bias.time_weights)),
          optional_tensor("position_weights", HF_MEMBER(attention.relative_bias.position_weights)),
          optional_tensor("timestamps", HF_MEMBER(attention.relative_bias.timestamps)),
          optional_tensor("query_timestamps", HF_MEMBER(attention.relative_bias.query_timestamps)),
          optional_tensor("num_targets", HF_MEMBER(attention.num_targets)),
          optional_tensor("num_contexts", HF_MEMBER(attention.num_contexts)),
          optional_tensor("key_ranges", HF_MEMBER(attention.key_ranges)),
          optional_tensor("scale_tensor", HF_MEMBER(attention.scale_tensor)),
          Setting{"max_seq_len", HF_MEMBER(attention.max_seq_len)}.with(kSymbolic),
          Setting{"append", HF_MEMBER(append)},
          Setting{"target_aware", HF_MEMBER(target_aware)},
          Setting{"alpha", HF_MEMBER(attention.alpha)},
          Setting{"scale", HF_MEMBER(attention.scale)},
          Setting{"causal", HF_MEMBER(attention.causal)},
          Setting{"max_attn_len", HF_MEMBER(attention.max_attn_len)}.with(kSymbolic),
          Setting{"min_full_attn_seq_len", HF_MEMBER(attention.min_full_attn_seq_len)}.with(
              kSymbolic),
          Setting{"contextual_seq_len", HF_MEMBER(attention.contextual_seq_len)}.with(kSymbolic),
          Setting{"target_group_size", HF_MEMBER(attention.target_group_size)}.with(kSymbolic),
          Setting{"bucket_divisor", HF_MEMBER(attention.relative_bias.bucket_divisor)},
          Setting{"saturate", HF_MEMBER(saturate)}.with({.has_default = true})},
      std::tuple{Tensor{"out", HF_MEMBER(attention.out)}});
}

inline constexpr auto kPagedAttention = paged_attention_operator("hstu_paged_attention", false);
inline constexpr auto kPagedAttentionAppend =
    paged_attention_operator("hstu_paged_attention_append", true);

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
               Setting{"longest", HF_MEMBER(longest)}.with({.symbolic = true}),
               added_tensor("checksum", HF_MEMBER(checksum)),
               added_tensor("writer", HF_MEMBER(writer)),
               added_tensor("earlier_lengths", HF_MEMBER(earlier_lengths)),
               Setting{"lookahead", HF_MEMBER(lookahead)}.with({.has_default = true})},
    std::tuple{Tensor{"cache_rows", HF_MEMBER(cache_rows)},
               Tensor{"seq_lengths", HF_MEMBER(seq_lengths)},
               Tensor{"kept_lengths", HF_MEMBER(kept_lengths)},
               optional_tensor("times", HF_MEMBER(times))});

inline constexpr auto kOperators =
    std::tie(kAttention, kAttentionBackward, kPagedAttention, kPagedAttentionAppend, kTimeBias,
             kTimeBiasBackward, kTimeBuckets, kSumByBucket, kCacheRows);

}  // namespace hyperfuse::hstu
