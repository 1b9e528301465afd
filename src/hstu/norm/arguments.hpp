// The argument tables of the norms, SiLU and `bias_gradient`.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/hstu_layer.hpp"

namespace hyperfuse::hstu {

inline constexpr std::tuple kWeightArguments{optional_tensor("weight", HF_MEMBER(weight)),
                                             optional_tensor("bias", HF_MEMBER(bias)),
                                             Setting{"eps", HF_MEMBER(eps)}};
inline constexpr std::tuple kWeightRequests{request<bool>("wants_weight", HF_MEMBER(grad_weight)),
                                            request<bool>("wants_bias", HF_MEMBER(grad_bias))};
inline constexpr std::tuple kWeightGradients{optional_tensor("grad_weight", HF_MEMBER(grad_weight)),
                                             optional_tensor("grad_bias", HF_MEMBER(grad_bias))};

inline constexpr std::tuple kLayerNormArguments{
    Tensor{"x", HF_MEMBER(x)},
    optional_tensor("update", HF_MEMBER(update)),
    kWeightArguments,
    Setting{"dtype", HF_MEMBER(dtype)},
    added_tensor("seq_offsets", HF_MEMBER(seq_offsets)),
    added_tensor("seq_lengths", HF_MEMBER(seq_lengths)),
    added_tensor("num_targets", HF_MEMBER(num_targets))};

inline constexpr auto kLayerNorm = make_operator<LayerNormArgs>(
    "hstu_layer_norm", kLayerNormArguments,
    std::tuple{Tensor{"y", HF_MEMBER(y)}, optional_tensor("x_new", HF_MEMBER(x_new))});

inline constexpr auto kLayerNormBackward = make_operator<LayerNormBackwardArgs>(
    "hstu_layer_norm_backward",
    std::tuple{Tensor{"grad_y", HF_MEMBER(grad_y)},
               optional_tensor("grad_x_new", HF_MEMBER(grad_x_new)), kWeightRequests,
               of_forward(kLayerNormArguments)},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)}, kWeightGradients});

inline constexpr std::tuple kSiluArguments{Tensor{"x", HF_MEMBER(x)}};

inline constexpr auto kSilu =
    make_operator<SiluArgs>("hstu_silu", kSiluArguments, std::tuple{Tensor{"y", HF_MEMBER(y)}});

inline constexpr auto kSiluBackward = make_operator<SiluBackwardArgs>(
    "hstu_silu_backward",
    std::tuple{Tensor{"grad_y", HF_MEMBER(grad_y)}, of_forward(kSiluArguments)},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)}});

inline constexpr std::tuple kGateSettings{
    optional_tensor("seed", HF_MEMBER(seed)), Setting{"dropout", HF_MEMBER(dropout)},
    Setting{"group_norm", HF_MEMBER(group_norm)}, Setting{"concat", HF_MEMBER(concat)}};
inline constexpr std::tuple kGatedNormArguments{
    Tensor{"x", HF_MEMBER(x)}, Tensor{"u", HF_MEMBER(u)}, kWeightArguments, kGateSettings};

inline constexpr auto kGatedNorm = make_operator<GatedNormArgs>(
    "hstu_gated_norm", kGatedNormArguments, std::tuple{Tensor{"y", HF_MEMBER(y)}});

inline constexpr auto kGatedNormBackward = make_operator<GatedNormBackwardArgs>(
    "hstu_gated_norm_backward",
    std::tuple{Tensor{"grad_y", HF_MEMBER(grad_y)}, kWeightRequests,
               of_forward(kGatedNormArguments)},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)}, Tensor{"grad_u", HF_MEMBER(grad_u)},
               kWeightGradients});

inline constexpr auto kBiasGradient = make_operator<BiasGradientArgs>(
    "hstu_bias_gradient",
    std::tuple{Tensor{"grad_y", HF_MEMBER(grad_y)}, Setting{"dtype", HF_MEMBER(dtype)}},
    std::tuple{Tensor{"grad_bias", HF_MEMBER(grad_bias)}});

void plan(const LayerNormArgs& args, Call& call);
void plan(const LayerNormBackwardArgs& args, Call& call);
void plan(const SiluArgs& args, Call& call);
void plan(const SiluBackwardArgs& args, Call& call);
void plan(const GatedNormArgs& args, Call& call);
void plan(const GatedNormBackwardArgs& args, Call& call);
void plan(const BiasGradientArgs& args, Call& call);

}  // namespace hyperfuse::hstu
