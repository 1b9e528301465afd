// The argument tables of `paged_attention`.
#pragma once

#include <atomic>

#include "hstu/attention/arguments.hpp"

namespace hyperfuse::hstu {

// PyTorch's schemas say what is written, so there is one operator for each value of `append`.
constexpr auto paged_attention_operator(std::string_view name, bool appends) {
  return make_operator<PagedAttentionArgs>(
      name,
      std::tuple{HF_TENSOR(attention.q),
                 HF_TENSOR(attention.k),
                 HF_TENSOR(attention.v),
                 HF_TENSOR(attention.q_offsets),
                 Tensor{"k_pages", HF_MEMBER(k_pages), {.in_place = appends}},
                 Tensor{"v_pages", HF_MEMBER(v_pages), {.in_place = appends}},
                 Tensor{"timestamp_pages",
                        HF_MEMBER(timestamp_pages),
                        {.optional = true, .in_place = appends}},
                 HF_TENSOR(page_table),
                 HF_OPTIONAL(cached_lengths),
                 HF_OPTIONAL(page_offsets),
                 HF_OPTIONAL(last_page_lengths),
                 HF_OPTIONAL(k_scale),
                 HF_OPTIONAL(v_scale),
                 HF_OPTIONAL(attention.relative_bias.time_weights),
                 HF_OPTIONAL(attention.relative_bias.position_weights),
                 HF_OPTIONAL(attention.relative_bias.timestamps),
                 HF_OPTIONAL(attention.relative_bias.query_timestamps),
                 HF_OPTIONAL(attention.num_targets),
                 HF_OPTIONAL(attention.num_contexts),
                 HF_OPTIONAL(attention.key_ranges),
                 HF_OPTIONAL(attention.scale_tensor),
                 HF_SETTING(attention.max_seq_len).with(kSymbolic),
                 HF_SETTING(append),
                 HF_SETTING(target_aware),
                 Group{HF_MEMBER(attention), kScoreSettings},
                 HF_SETTING(attention.target_group_size).with(kSymbolic),
                 HF_SETTING(attention.relative_bias.bucket_divisor),
                 HF_SETTING(saturate).with(kAdded)},
      std::tuple{HF_TENSOR(attention.out)});
}

inline constexpr auto kPagedAttention = paged_attention_operator("hstu_paged_attention", false);
inline constexpr auto kPagedAttentionAppend =
    paged_attention_operator("hstu_paged_attention_append", true);

void plan(const PagedAttentionArgs& args, Call& call);

// How many calls have appended to pages, in any thread.
std::atomic<std::int64_t>& appending_calls();

}  // namespace hyperfuse::hstu
