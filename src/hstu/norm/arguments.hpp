// The argument tables of the norms, SiLU and `bias_gradient`.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/hstu_layer.hpp"

namespace hyperfuse::hstu {

inline constexpr std::tuple kWeightArguments{HF_OPTIONAL(weight), HF_OPTIONAL(bias),
                                             HF_SETTING(eps)};
inline constexpr std::tuple kWeightRequests{request<bool>("wants_weight", HF_MEMBER(grad_weight)),
                                            request<bool>("wants_bias", HF_MEMBER(grad_bias))};
inline constexpr std::tuple kWeightGradients{HF_OPTIONAL(grad_weight), HF_OPTIONAL(grad_bias)};

inline constexpr std::tuple kLayerNormArguments{
    HF_TENSOR(x),          HF_OPTIONAL(update),         kWeightArguments,
    HF_SETTING(dtype),     HF_ADDED(seq_offsets),       HF_ADDED(seq_lengths),
    HF_ADDED(num_targets), HF_SETTING(rms).with(kAdded)};

inline constexpr auto kLayerNorm = make_operator<LayerNormArgs>(
    "hstu_layer_norm", kLayerNormArguments, std::tuple{HF_TENSOR(y), HF_OPTIONAL(x_new)});

inline constexpr auto kLayerNormBackward = make_operator<LayerNormBackwardArgs>(
    "hstu_layer_norm_backward",
    std::tuple{HF_TENSOR(grad_y), HF_OPTIONAL(grad_x_new), kWeightRequests,
               of_forward(kLayerNormArguments)},
    std::tuple{HF_TENSOR(grad_x), kWeightGradients});

inline constexpr std::tuple kSwishLayerNormArguments{HF_TENSOR(x), kWeightArguments};

inline constexpr auto kSwishLayerNorm = make_operator<SwishLayerNormArgs>(
    "hstu_swish_layer_norm", kSwishLayerNormArguments, std::tuple{HF_TENSOR(y)});

inline constexpr auto kSwishLayerNormBackward = make_operator<SwishLayerNormBackwardArgs>(
    "hstu_swish_layer_norm_backward",
    std::tuple{HF_TENSOR(grad_y), kWeightRequests, of_forward(kSwishLayerNormArguments)},
    std::tuple{HF_TENSOR(grad_x), kWeightGradients});

inline constexpr std::tuple kSiluArguments{HF_TENSOR(x)};

inline constexpr auto kSilu =
    make_operator<SiluArgs>("hstu_silu", kSiluArguments, std::tuple{HF_TENSOR(y)});

inline constexpr auto kSiluBackward = make_operator<SiluBackwardArgs>(
    "hstu_silu_backward", std::tuple{HF_TENSOR(grad_y), of_forward(kSiluArguments)},
    std::tuple{HF_TENSOR(grad_x)});

inline constexpr std::tuple kGateSettings{HF_OPTIONAL(seed), HF_SETTING(dropout),
                                          HF_SETTING(group_norm), HF_SETTING(concat)};
inline constexpr std::tuple kGatedNormArguments{HF_TENSOR(x),
                                                HF_TENSOR(u),
                                                kWeightArguments,
                                                kGateSettings,
                                                HF_SETTING(concat_parts).with(kAdded),
                                                HF_SETTING(gate).with(kAdded),
                                                HF_SETTING(rms).with(kAdded),
                                                HF_ADDED(dropout_rows)};

inline constexpr auto kGatedNorm =
    make_operator<GatedNormArgs>("hstu_gated_norm", kGatedNormArguments, std::tuple{HF_TENSOR(y)});

inline constexpr auto kGatedNormBackward = make_operator<GatedNormBackwardArgs>(
    "hstu_gated_norm_backward",
    std::tuple{HF_TENSOR(grad_y), kWeightRequests, of_forward(kGatedNormArguments)},
    std::tuple{HF_TENSOR(grad_x), HF_TENSOR(grad_u), kWeightGradients});

inline constexpr auto kBiasGradient = make_operator<BiasGradientArgs>(
    "hstu_bias_gradient", std::tuple{HF_TENSOR(grad_y), HF_SETTING(dtype)},
    std::tuple{HF_TENSOR(grad_bias)});

// The gate's backward, which also replaces `grad_y` by the forward's result. `grad_y` is
// contiguous.
struct GatedNormRecomputeArgs {
  const GatedNormBackwardArgs& backward;
};

void plan(const LayerNormArgs& args, Call& call);
void plan(const LayerNormBackwardArgs& args, Call& call);
void plan(const SwishLayerNormArgs& args, Call& call);
void plan(const SwishLayerNormBackwardArgs& args, Call& call);
void plan(const SiluArgs& args, Call& call);
void plan(const SiluBackwardArgs& args, Call& call);
void plan(const GatedNormArgs& args, Call& call);
void plan(const GatedNormBackwardArgs& args, Call& call);
void plan(const GatedNormRecomputeArgs& args, Call& call);
void plan(const BiasGradientArgs& args, Call& call);

}  // namespace hyperfuse::hstu
