// The argument tables of `attention` and its backward.
#pragma once

#include "core/argument_table.hpp"
#include "hstu/attention/params.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

// Clamped, since no sequence is longer than kMaxCount.
inline int check_length(std::string_view argument, std::int64_t value) {
  check_at_least(argument, value, 0);
  return clamp_position(value);
}

inline FastDivmod check_group_size(std::string_view argument, std::int64_t value) {
  check_at_least(argument, value, 1);
  return FastDivmod(clamp_position(value));
}

// Paged attention has these in the same order.
inline constexpr std::tuple kScoreSettings{
    Setting{"alpha", HF_MEMBER(alpha), HF_MEMBER(alpha), check_finite},
    Setting{"scale", HF_MEMBER(scale)},
    Setting{"causal", HF_MEMBER(causal), HF_MEMBER(masks.causal), check_bool},
    Setting{"max_attn_len", HF_MEMBER(max_attn_len), HF_MEMBER(masks.window), check_length}.with(
        kSymbolic),
    Setting{"min_full_attn_seq_len", HF_MEMBER(min_full_attn_seq_len),
            HF_MEMBER(masks.min_full_attn_seq_len), check_length}
        .with(kSymbolic),
    Setting{"contextual_seq_len", HF_MEMBER(contextual_seq_len), HF_MEMBER(batch.context),
            check_length}
        .with(kSymbolic),
};

// All but q, k and v. The whole layer takes these too.
inline constexpr std::tuple kAttentionOptions{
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
    Setting{"max_seq_len", HF_MEMBER(max_seq_len)}.with(kSymbolic),
    kScoreSettings,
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

inline constexpr std::tuple kAttentionArguments{Tensor{"q", HF_MEMBER(q)},
                                                Tensor{"k", HF_MEMBER(k)},
                                                Tensor{"v", HF_MEMBER(v)}, kAttentionOptions};

inline constexpr auto kAttention = make_operator<AttentionArgs>(
    "hstu_attention", kAttentionArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kAttentionBackward = make_operator<AttentionBackwardArgs>(
    "hstu_attention_backward",
    std::tuple{Tensor{"grad_out", HF_MEMBER(grad_out)},
               request<bool>("wants_bias", HF_MEMBER(grad_bias)),
               request<bool>("wants_time", HF_MEMBER(grad_time_weights)),
               request<bool>("wants_position", HF_MEMBER(grad_position_weights)),
               of_forward(kAttentionArguments)},
    std::tuple{Tensor{"grad_q", HF_MEMBER(grad_q)}, Tensor{"grad_k", HF_MEMBER(grad_k)},
               Tensor{"grad_v", HF_MEMBER(grad_v)},
               optional_tensor("grad_bias", HF_MEMBER(grad_bias)),
               optional_tensor("grad_time_weights", HF_MEMBER(grad_time_weights)),
               optional_tensor("grad_position_weights", HF_MEMBER(grad_position_weights))});

void plan(const AttentionArgs& args, Call& call);
void plan(const AttentionBackwardArgs& args, Call& call);

}  // namespace hyperfuse::hstu
