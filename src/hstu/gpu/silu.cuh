// The activation on the GPU, and the factors that its gradients are still owed.
#pragma once

#include <type_traits>

#include "gpu/vector.cuh"
#include "hstu/params.hpp"
#include "math/functions.hpp"

namespace hyperfuse::hstu {

// An argument at which the value and the slope are exactly zero.
inline constexpr float kHidden = -1e30F;

template <class T>
struct Silu {
  // bf16 takes one special function in place of two. Its error is below bf16's rounding, but not
  // below fp16's.
  static constexpr bool kByTanh = std::is_same_v<T, gpu::bf16>;
  // The argument is x = kUnit s, and the slope is by x.
  static constexpr float kUnit = kByTanh ? 0.5F : 1.0F;

  float value;
  float upstream_times_slope;

  HF_DEVICE Silu(float x, float upstream) {
    if constexpr (kByTanh) {
      const float tanh = ptx::coarse_tanh(x);
      value = fmaf(x, tanh, x);
      upstream_times_slope = fmaf(fmaf(-value, tanh, value) + tanh, upstream, upstream);
    } else {
      const float gate = math::sigmoid(x);
      value = x * gate;
      upstream_times_slope = (fmaf(-value, gate, value) + gate) * upstream;
    }
  }
};

// A backward's factors. With a scale for each row, that multiplies the pairs and counts as 1 here.
template <class T>
struct GradientFactors {
  float scale;
  float early = 1;  // For the scores' gradients, before they are rounded.
  float late;       // For the sum of their products.

  HF_DEVICE explicit GradientFactors(const Attention& problem)
      : scale(problem.scale.is_per_row() ? 1 : problem.scale.at<float>(0)),
        late(scale * problem.alpha.as<float>() * Silu<T>::kUnit) {
    if constexpr (std::is_same_v<T, gpu::fp16>) {
      // All of the factor before rounding would underflow, and none of it would overflow under loss
      // scaling. This leaves each term about the size of a sum of 4096 of them.
      const float whole = late;
      late = fmaxf(fabsf(whole), 1.0F / 64);
      early = whole * math::reciprocal(late);
    }
  }
};

}  // namespace hyperfuse::hstu
