// The argument tables of the whole layer. core/argument_table.hpp explains them.
#pragma once

#include "core/argument_table.hpp"
#include "hstu_layer.hpp"

namespace hyperfuse::binding {

using table::added_tensor, table::optional_tensor, table::request, table::Setting;

inline constexpr table::Traits kSymbolic{.symbolic = true};

inline constexpr std::tuple kLayerArguments{
    table::Tensor{"x", HF_MEMBER(input_norm.x)},
    optional_tensor("update", HF_MEMBER(input_norm.update)),
    optional_tensor("input_norm_weight", HF_MEMBER(input_norm.weight)),
    optional_tensor("input_norm_bias", HF_MEMBER(input_norm.bias)),
    table::Tensor{"uvqk_weight", HF_MEMBER(uvqk_weight)},
    optional_tensor("uvqk_bias", HF_MEMBER(uvqk_bias)),
    optional_tensor("bias", HF_MEMBER(attention.bias)),
    optional_tensor("time_weights", HF_MEMBER(attention.relative_bias.time_weights)),
    optional_tensor("position_weights", HF_MEMBER(attention.relative_bias.position_weights)),
    optional_tensor("output_norm_weight", HF_MEMBER(gate.weight)),
    optional_tensor("output_norm_bias", HF_MEMBER(gate.bias)),
    table::Tensor{"output_weight", HF_MEMBER(output_weight)},
    optional_tensor("output_bias", HF_MEMBER(output_bias)),
    table::Tensor{"seq_offsets", HF_MEMBER(attention.seq_offsets)},
    optional_tensor("seq_lengths", HF_MEMBER(attention.seq_lengths)),
    optional_tensor("num_targets", HF_MEMBER(attention.num_targets)),
    optional_tensor("mask", HF_MEMBER(attention.mask)),
    optional_tensor("timestamps", HF_MEMBER(attention.relative_bias.timestamps)),
    optional_tensor("query_timestamps", HF_MEMBER(attention.relative_bias.query_timestamps)),
    optional_tensor("seed", HF_MEMBER(gate.seed)),
    Setting{"heads", HF_MEMBER(heads)},
    Setting{"qk_dim", HF_MEMBER(qk_dim)},
    Setting{"v_dim", HF_MEMBER(v_dim)},
    Setting{"silu_on_u_only", HF_MEMBER(silu_on_u_only)},
    Setting{"recompute", HF_MEMBER(recompute)},
    Setting{"input_norm_eps", HF_MEMBER(input_norm.eps)},
    Setting{"max_seq_len", HF_MEMBER(attention.max_seq_len)}.with(kSymbolic),
    Setting{"alpha", HF_MEMBER(attention.alpha)},
    Setting{"scale", HF_MEMBER(attention.scale)},
    Setting{"causal", HF_MEMBER(attention.causal)},
    Setting{"max_attn_len", HF_MEMBER(attention.max_attn_len)}.with(kSymbolic),
    Setting{"min_full_attn_seq_len", HF_MEMBER(attention.min_full_attn_seq_len)}.with(kSymbolic),
    Setting{"contextual_seq_len", HF_MEMBER(attention.contextual_seq_len)}.with(kSymbolic),
    Setting{"bucket_divisor", HF_MEMBER(attention.relative_bias.bucket_divisor)},
    Setting{"eps", HF_MEMBER(gate.eps)},
    Setting{"dropout", HF_MEMBER(gate.dropout)},
    Setting{"group_norm", HF_MEMBER(gate.group_norm)},
    Setting{"concat", HF_MEMBER(gate.concat)},
    Setting{"kv_heads", HF_MEMBER(kv_heads)}.with({.has_default = true}),
    added_tensor("num_contexts", HF_MEMBER(attention.num_contexts)),
    Setting{"target_group_size", HF_MEMBER(attention.target_group_size)}.with(
        {.symbolic = true, .has_default = true}),
    added_tensor("key_ranges", HF_MEMBER(attention.key_ranges)),
    Setting{"target_aware", HF_MEMBER(target_aware)}.with({.has_default = true}),
};

inline constexpr std::tuple kLayerSaved{table::Tensor{"saved_attended", HF_MEMBER(attended)},
                                        optional_tensor("saved_normed", HF_MEMBER(normed)),
                                        optional_tensor("saved_uvqk", HF_MEMBER(uvqk)),
                                        optional_tensor("saved_activated", HF_MEMBER(activated)),
                                        optional_tensor("saved_gated", HF_MEMBER(gated))};

inline constexpr auto kLayer = table::make_operator<LayerArgs>(
    "hstu_layer", kLayerArguments,
    std::tuple_cat(std::tuple{table::Tensor{"x_new", HF_MEMBER(x_new)},
                              table::Tensor{"next_update", HF_MEMBER(next_update)}},
                   kLayerSaved));

inline constexpr auto kPagedLayer = table::make_operator<PagedLayerArgs>(
    "hstu_paged_layer",
    std::tuple{table::Tensor{"k_pages", HF_MEMBER(paged.k_pages), {.in_place = true}},
               table::Tensor{"v_pages", HF_MEMBER(paged.v_pages), {.in_place = true}},
               table::Tensor{"timestamp_pages",
                             HF_MEMBER(paged.timestamp_pages),
                             {.optional = true, .in_place = true}},
               optional_tensor("k_scale", HF_MEMBER(paged.k_scale)),
               optional_tensor("v_scale", HF_MEMBER(paged.v_scale)),
               table::Tensor{"page_table", HF_MEMBER(paged.page_table)},
               table::Tensor{"cached_lengths", HF_MEMBER(paged.cached_lengths)}, kLayerArguments},
    std::tuple{table::Tensor{"x_new", HF_MEMBER(forward.x_new)},
               table::Tensor{"next_update", HF_MEMBER(forward.next_update)}});

#define HF_FOR_EACH_LAYER_WEIGHT(X)                                                     \
  X(input_norm_weight), X(input_norm_bias), X(uvqk_weight), X(uvqk_bias), X(bias),      \
      X(time_weights), X(position_weights), X(output_norm_weight), X(output_norm_bias), \
      X(output_weight), X(output_bias)
#define HF_LAYER_REQUEST(name) request<bool>("wants_" #name, HF_MEMBER(grad_##name))
#define HF_LAYER_GRADIENT(name) optional_tensor("grad_" #name, HF_MEMBER(grad_##name))

inline constexpr auto kLayerBackward = table::make_operator<LayerBackwardArgs>(
    "hstu_layer_backward",
    std::tuple_cat(std::tuple{optional_tensor("grad_x_new", HF_MEMBER(grad_x_new)),
                              table::Tensor{"grad_next_update", HF_MEMBER(grad_next_update)},
                              HF_FOR_EACH_LAYER_WEIGHT(HF_LAYER_REQUEST)},
                   kLayerSaved, table::of_forward(kLayerArguments)),
    std::tuple{table::Tensor{"grad_x", HF_MEMBER(grad_x)},
               HF_FOR_EACH_LAYER_WEIGHT(HF_LAYER_GRADIENT)});

}  // namespace hyperfuse::binding
