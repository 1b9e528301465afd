// SiLU, and its derivative times a gradient `dp`.
#pragma once

#include <type_traits>

#include "gpu/vector.cuh"
#include "math/functions.hpp"

namespace hyperfuse::gpu {

template <class T>
struct Silu {
  // bf16 uses tanh.approx: one MUFU instruction instead of two. Its error is below bf16's rounding
  // but above fp16's.
  static constexpr bool kByTanh = std::is_same_v<T, bf16>;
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

}  // namespace hyperfuse::gpu
