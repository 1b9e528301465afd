// The argument tables of `attention` and its backward.
#pragma once

#include "core/argument_table.hpp"
#include "hstu/attention/params.hpp"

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
    HF_CHECKED(alpha, check_finite),
    HF_SETTING(scale),
    Setting{"causal", HF_MEMBER(causal), HF_MEMBER(masks.causal), check_bool},
    Setting{"max_attn_len", HF_MEMBER(max_attn_len), HF_MEMBER(masks.window), check_length}.with(
        kSymbolic),
    Setting{"min_full_attn_seq_len", HF_MEMBER(min_full_attn_seq_len),
            HF_MEMBER(masks.min_full_attn_seq_len), check_length}
        .with(kSymbolic),
    Setting{"contextual_seq_len", HF_MEMBER(contextual_seq_len), HF_MEMBER(batch.context),
            check_length}
        .with(kSymbolic)};

// All but q, k and v. The whole layer takes these too.
inline constexpr std::tuple kAttentionOptions{
    HF_OPTIONAL(bias),
    HF_OPTIONAL(relative_bias.time_weights),
    HF_OPTIONAL(relative_bias.position_weights),
    HF_TENSOR(seq_offsets),
    HF_OPTIONAL(q_offsets),
    HF_OPTIONAL(seq_lengths),
    HF_OPTIONAL(num_targets),
    HF_OPTIONAL(mask),
    HF_OPTIONAL(scale_tensor),
    HF_OPTIONAL(relative_bias.timestamps),
    HF_OPTIONAL(relative_bias.query_timestamps),
    HF_SETTING(max_seq_len).with(kSymbolic),
    kScoreSettings,
    Setting{"bucket_divisor", HF_MEMBER(relative_bias.bucket_divisor),
            HF_MEMBER(relative.bucket_divisor), check_positive},
    HF_ADDED(num_contexts),
    Setting{"target_group_size", HF_MEMBER(target_group_size), HF_MEMBER(masks.target_group),
            check_group_size}
        .with({.symbolic = true, .has_default = true}),
    HF_ADDED(key_ranges),
    HF_ADDED(q_lengths),
    HF_CHECKED(bias_scale, check_finite).with(kAdded),
    table::AllowTf32{}};

inline constexpr std::tuple kAttentionArguments{HF_TENSOR(q), HF_TENSOR(k), HF_TENSOR(v),
                                                kAttentionOptions};

inline constexpr auto kAttention =
    make_operator<AttentionArgs>("hstu_attention", kAttentionArguments, std::tuple{HF_TENSOR(out)});

inline constexpr auto kAttentionBackward = make_operator<AttentionBackwardArgs>(
    "hstu_attention_backward",
    std::tuple{HF_TENSOR(grad_out), request<bool>("wants_bias", HF_MEMBER(grad_bias)),
               request<bool>("wants_time", HF_MEMBER(grad_time_weights)),
               request<bool>("wants_position", HF_MEMBER(grad_position_weights)),
               of_forward(kAttentionArguments)},
    std::tuple{HF_TENSOR(grad_q), HF_TENSOR(grad_k), HF_TENSOR(grad_v), HF_OPTIONAL(grad_bias),
               HF_OPTIONAL(grad_time_weights), HF_OPTIONAL(grad_position_weights)});

// A backward through attention and the SiLU that made q, k and v of these. They have the same
// shapes, and each row's heads side by side.
struct SiluAttentionBackwardArgs {
  const AttentionBackwardArgs& attention;
  const Input &q, &k, &v;

  // Only the GPUs' 16-bit kernels have it, for aligned heads.
  bool is_supported() const;
};

void plan(const SiluAttentionBackwardArgs& args, Call& call);
void plan(const AttentionArgs& args, Call& call);
void plan(const AttentionBackwardArgs& args, Call& call);

}  // namespace hyperfuse::hstu
