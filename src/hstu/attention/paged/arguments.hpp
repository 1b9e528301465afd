// The argument tables of `paged_attention`.
#pragma once

#include <atomic>

#include "hstu/attention/arguments.hpp"

namespace hyperfuse::hstu {

// PyTorch's schemas say what is written, so there is one operator for each value of `append`.
constexpr auto paged_attention_operator(std::string_view name, bool appends) {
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
          Group{HF_MEMBER(attention), kScoreSettings},
          Setting{"target_group_size", HF_MEMBER(attention.target_group_size)}.with(kSymbolic),
          Setting{"bucket_divisor", HF_MEMBER(attention.relative_bias.bucket_divisor)},
          Setting{"saturate", HF_MEMBER(saturate)}.with({.has_default = true})},
      std::tuple{Tensor{"out", HF_MEMBER(attention.out)}});
}

inline constexpr auto kPagedAttention = paged_attention_operator("hstu_paged_attention", false);
inline constexpr auto kPagedAttentionAppend =
    paged_attention_operator("hstu_paged_attention_append", true);

void plan(const PagedAttentionArgs& args, Call& call);

// How many calls have appended to pages, in any thread.
std::atomic<std::int64_t>& appending_calls();

}  // namespace hyperfuse::hstu
