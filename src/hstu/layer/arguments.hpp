// The argument tables of the whole layer.
#pragma once

#include "core/runner.hpp"
#include "hstu/attention/paged/arguments.hpp"
#include "hstu/norm/arguments.hpp"

namespace hyperfuse::hstu {

inline constexpr std::tuple kLayerArguments{
    Tensor{"x", HF_MEMBER(input_norm.x)},
    optional_tensor("update", HF_MEMBER(input_norm.update)),
    optional_tensor("input_norm_weight", HF_MEMBER(input_norm.weight)),
    optional_tensor("input_norm_bias", HF_MEMBER(input_norm.bias)),
    Tensor{"uvqk_weight", HF_MEMBER(uvqk_weight)},
    optional_tensor("uvqk_bias", HF_MEMBER(uvqk_bias)),
    optional_tensor("output_norm_weight", HF_MEMBER(gate.weight)),
    optional_tensor("output_norm_bias", HF_MEMBER(gate.bias)),
    Tensor{"output_weight", HF_MEMBER(output_weight)},
    optional_tensor("output_bias", HF_MEMBER(output_bias)),
    Setting{"heads", HF_MEMBER(heads)},
    Setting{"kv_heads", HF_MEMBER(kv_heads)},
    Setting{"qk_dim", HF_MEMBER(qk_dim)},
    Setting{"v_dim", HF_MEMBER(v_dim)},
    Setting{"silu_on_u_only", HF_MEMBER(silu_on_u_only)},
    Setting{"recompute", HF_MEMBER(recompute)},
    Setting{"target_aware", HF_MEMBER(target_aware)},
    Setting{"input_norm_eps", HF_MEMBER(input_norm.eps)},
    Setting{"output_norm_eps", HF_MEMBER(gate.eps)},
    Group{HF_MEMBER(gate), kGateSettings},
    Group{HF_MEMBER(attention), kAttentionOptions},
};

inline constexpr std::tuple kLayerSaved{Tensor{"saved_attended", HF_MEMBER(attended)},
                                        optional_tensor("saved_normed", HF_MEMBER(normed)),
                                        optional_tensor("saved_uvqk", HF_MEMBER(uvqk)),
                                        optional_tensor("saved_activated", HF_MEMBER(activated)),
                                        optional_tensor("saved_gated", HF_MEMBER(gated))};

inline constexpr auto kLayer = make_operator<LayerArgs>(
    "hstu_layer", kLayerArguments,
    std::tuple{Tensor{"x_new", HF_MEMBER(x_new)}, Tensor{"next_update", HF_MEMBER(next_update)},
               kLayerSaved});

inline constexpr auto kPagedLayer = make_operator<PagedLayerArgs>(
    "hstu_paged_layer",
    std::tuple{Tensor{"k_pages", HF_MEMBER(paged.k_pages), {.in_place = true}},
               Tensor{"v_pages", HF_MEMBER(paged.v_pages), {.in_place = true}},
               Tensor{"timestamp_pages",
                      HF_MEMBER(paged.timestamp_pages),
                      {.optional = true, .in_place = true}},
               optional_tensor("k_scale", HF_MEMBER(paged.k_scale)),
               optional_tensor("v_scale", HF_MEMBER(paged.v_scale)),
               Tensor{"page_table", HF_MEMBER(paged.page_table)},
               Tensor{"cached_lengths", HF_MEMBER(paged.cached_lengths)},
               of_forward(kLayerArguments)},
    std::tuple{Tensor{"x_new", HF_MEMBER(forward.x_new)},
               Tensor{"next_update", HF_MEMBER(forward.next_update)}});

#define HF_GRADIENT(name) optional_tensor("grad_" #name, HF_MEMBER(grad_##name))
inline constexpr std::tuple kLayerGradients{Tensor{"grad_x", HF_MEMBER(grad_x)},
                                            HF_GRADIENT(input_norm_weight),
                                            HF_GRADIENT(input_norm_bias),
                                            HF_GRADIENT(uvqk_weight),
                                            HF_GRADIENT(uvqk_bias),
                                            HF_GRADIENT(bias),
                                            HF_GRADIENT(time_weights),
                                            HF_GRADIENT(position_weights),
                                            HF_GRADIENT(output_norm_weight),
                                            HF_GRADIENT(output_norm_bias),
                                            HF_GRADIENT(output_weight),
                                            HF_GRADIENT(output_bias)};

inline constexpr auto kLayerBackward = make_operator<LayerBackwardArgs>(
    "hstu_layer_backward",
    std::tuple{optional_tensor("grad_x_new", HF_MEMBER(grad_x_new)),
               Tensor{"grad_next_update", HF_MEMBER(grad_next_update)},
               table::RequestBits{"wanted", kLayerGradients}, kLayerSaved,
               of_forward(kLayerArguments)},
    kLayerGradients);

Results run(const LayerArgs& args, const Runner& runner);
Results run(const LayerBackwardArgs& args, const Runner& runner);
Results run(const PagedLayerArgs& args, const Runner& runner);

}  // namespace hyperfuse::hstu
