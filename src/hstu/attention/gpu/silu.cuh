// The constant factors around attention's SiLU.
#pragma once

#include <type_traits>

#include "gpu/silu.cuh"
#include "hstu/attention/gpu/params.hpp"

namespace hyperfuse::hstu {

// SiLU and its derivative are exactly zero here.
inline constexpr float kMaskedScore = -1e30F;

using gpu::Silu;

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
