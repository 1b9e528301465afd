// The argument tables of the whole layer.
#pragma once

#include "core/runner.hpp"
#include "hstu/attention/paged/arguments.hpp"
#include "hstu/norm/arguments.hpp"

namespace hyperfuse::hstu {

inline constexpr std::tuple kLayerArguments{
    HF_TENSOR(input_norm.x),
    HF_OPTIONAL(input_norm.update),
    optional_tensor("input_norm_weight", HF_MEMBER(input_norm.weight)),
    optional_tensor("input_norm_bias", HF_MEMBER(input_norm.bias)),
    HF_TENSOR(uvqk_weight),
    HF_OPTIONAL(uvqk_bias),
    optional_tensor("output_norm_weight", HF_MEMBER(gate.weight)),
    optional_tensor("output_norm_bias", HF_MEMBER(gate.bias)),
    HF_TENSOR(output_weight),
    HF_OPTIONAL(output_bias),
    HF_SETTING(heads),
    HF_SETTING(kv_heads),
    HF_SETTING(qk_dim),
    HF_SETTING(v_dim),
    HF_SETTING(silu_on_u_only),
    HF_SETTING(recompute),
    HF_SETTING(target_aware),
    Setting{"input_norm_eps", HF_MEMBER(input_norm.eps)},
    Setting{"output_norm_eps", HF_MEMBER(gate.eps)},
    Setting{"input_norm_rms", HF_MEMBER(input_norm.rms)},
    Setting{"output_norm_rms", HF_MEMBER(gate.rms)},
    Group{HF_MEMBER(gate), kGateSettings},
    HF_SETTING(gate.concat_parts),
    HF_SETTING(gate.gate),
    Group{HF_MEMBER(attention), kAttentionOptions}};

inline constexpr std::tuple kLayerSaved{Tensor{"saved_attended", HF_MEMBER(attended)},
                                        optional_tensor("saved_normed", HF_MEMBER(normed)),
                                        optional_tensor("saved_uvqk", HF_MEMBER(uvqk)),
                                        optional_tensor("saved_activated", HF_MEMBER(activated)),
                                        optional_tensor("saved_gated", HF_MEMBER(gated))};

inline constexpr auto kLayer =
    make_operator<LayerArgs>("hstu_layer", kLayerArguments,
                             std::tuple{HF_TENSOR(x_new), HF_TENSOR(next_update), kLayerSaved});

inline constexpr auto kPagedLayer = make_operator<PagedLayerArgs>(
    "hstu_paged_layer",
    std::tuple{Tensor{"k_pages", HF_MEMBER(paged.k_pages), {.in_place = true}},
               Tensor{"v_pages", HF_MEMBER(paged.v_pages), {.in_place = true}},
               Tensor{"timestamp_pages",
                      HF_MEMBER(paged.timestamp_pages),
                      {.optional = true, .in_place = true}},
               HF_OPTIONAL(paged.k_scale), HF_OPTIONAL(paged.v_scale), HF_TENSOR(paged.page_table),
               HF_TENSOR(paged.cached_lengths), of_forward(kLayerArguments)},
    std::tuple{HF_TENSOR(forward.x_new), HF_TENSOR(forward.next_update)});

inline constexpr std::tuple kLayerGradients{HF_TENSOR(grad_x),
                                            HF_OPTIONAL(grad_input_norm_weight),
                                            HF_OPTIONAL(grad_input_norm_bias),
                                            HF_OPTIONAL(grad_uvqk_weight),
                                            HF_OPTIONAL(grad_uvqk_bias),
                                            HF_OPTIONAL(grad_bias),
                                            HF_OPTIONAL(grad_time_weights),
                                            HF_OPTIONAL(grad_position_weights),
                                            HF_OPTIONAL(grad_output_norm_weight),
                                            HF_OPTIONAL(grad_output_norm_bias),
                                            HF_OPTIONAL(grad_output_weight),
                                            HF_OPTIONAL(grad_output_bias)};

inline constexpr auto kLayerBackward = make_operator<LayerBackwardArgs>(
    "hstu_layer_backward",
    std::tuple{HF_OPTIONAL(grad_x_new), HF_TENSOR(grad_next_update),
               table::RequestBits{"wanted", kLayerGradients}, kLayerSaved,
               of_forward(kLayerArguments)},
    kLayerGradients);

// A layer without `update`, whose last product adds the residual.
struct ResidualLayerArgs : LayerArgs {
  Output out = {};  // x + next_update
};

inline constexpr auto kResidualLayer = make_operator<ResidualLayerArgs>(
    "hstu_residual_layer", kLayerArguments, std::tuple{HF_TENSOR(out), kLayerSaved});

// A last layer, of which only the targets' rows are read. The rows of `uvqk_weight` and `uvqk_bias`
// are here those of u, q, v and k in turn, and `attention` has the targets' `q_offsets`.
// `next_update` and `attended` have a row for each target. It saves no `activated` or `gated`, and
// its `uvqk` has only v and k. Without an `update` it has no `x_new`.
struct TargetLayerArgs : LayerArgs {
  Input target_rows = {};  // [targets], from `hstu_target_rows`
  Output x_targets = {};   // Those rows of `x_new`.
};

struct TargetLayerBackwardArgs : LayerBackwardArgs {
  Input target_rows = {};
  std::optional<Input> grad_x_targets = std::nullopt;
};

inline constexpr auto kTargetLayer = make_operator<TargetLayerArgs>(
    "hstu_target_layer", std::tuple{HF_TENSOR(target_rows), kLayerArguments},
    std::tuple{HF_TENSOR(x_targets), HF_OPTIONAL(x_new), HF_TENSOR(next_update), kLayerSaved});

inline constexpr auto kTargetLayerBackward = make_operator<TargetLayerBackwardArgs>(
    "hstu_target_layer_backward",
    std::tuple{HF_OPTIONAL(grad_x_targets), HF_TENSOR(target_rows), kLayerBackward.arguments},
    kLayerGradients);

Results run(const TargetLayerArgs& args, const Runner& runner);
Results run(const TargetLayerBackwardArgs& args, const Runner& runner);
Results run(const LayerArgs& args, const Runner& runner);
Results run(const ResidualLayerArgs& args, const Runner& runner);
Results run(const LayerBackwardArgs& args, const Runner& runner);
Results run(const PagedLayerArgs& args, const Runner& runner);

}  // namespace hyperfuse::hstu
