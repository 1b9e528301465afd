// SiLU on the GPU, and the constant factors of its gradients.
#pragma once

#include <type_traits>

#include "gpu/vector.cuh"
#include "hstu/gpu/params.hpp"
#include "math/functions.hpp"

namespace hyperfuse::hstu {

// SiLU and its derivative are exactly zero here.
inline constexpr float kMaskedScore = -1e30F;

template <class T>
struct Silu {
  // bf16 uses tanh.approx: one MUFU instruction instead of two. Its error is below bf16's rounding
  // but above fp16's.
  static constexpr bool kByTanh = std::is_same_v<T, gpu::bf16>;
  // The argument is x = kUnit s, and the derivative is with respect to x.
  static constexpr float kUnit = kByTanh ? 0.5F : 1.0F;

  float value;
  float ds;

  HF_DEVICE Silu(float x, float dp) {
    if constexpr (kByTanh) {
      const float tanh = ptx::tanh_approx(x);
      value = fmaf(x, tanh, x);
      ds = fmaf(fmaf(-value, tanh, value) + tanh, dp, dp);
    } else {
      const float gate = math::sigmoid(x);
      value = x * gate;
      ds = (fmaf(-value, gate, value) + gate) * dp;
    }
  }
};

// From a dense bias to Silu's argument.
template <class T>
HF_DEVICE float bias_factor(const AttentionParams& problem) {
  return problem.bias_scale.as<float>() * Silu<T>::kUnit;
}

// The backward's constant factors. A per-row `scale` multiplies P and dS instead, and is 1 here.
template <class T>
struct GradientFactors {
  float scale;
  float early = 1;  // Multiplies dS before it is rounded.
  float late;       // Multiplies dQ or dK in the epilogue.

  HF_DEVICE explicit GradientFactors(const GpuAttentionParams& problem)
      : scale(problem.scale.is_per_row() ? 1 : problem.scale.at<float>(0)),
        late(scale * problem.alpha.as<float>() * Silu<T>::kUnit) {
    if constexpr (std::is_same_v<T, gpu::fp16>) {
      // Applying the whole factor before rounding would underflow, and applying none would overflow
      // under loss scaling. This split leaves each term about the size of a sum of 4096.
      const float whole = late;
      late = fmaxf(fabsf(whole), 1.0F / 64);
      early = whole * math::reciprocal(late);
    }
  }
};

}  // namespace hyperfuse::hstu
