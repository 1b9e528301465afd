// The norm of y, on a lane's vector of columns.
#pragma once

#include "mhc/post/gpu.cuh"
#include "mhc/pre/formulas/forward.hpp"

namespace hyperfuse::mhc {

template <class T, int kCount>
HF_DEVICE void load_norm_weights(const PreParams& pre, std::int64_t column,
                                 float (&weights)[kCount]) {
  if (pre.norm_weight_is_narrow) {
    const auto narrow = gpu::load<kCount>(pre.norm_weight.as<T>() + column);
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) weights[i] = narrow[i];
  } else {
    gpu::load_floats<kCount % 4 == 0 ? 4 : 1>(weights, pre.norm_weight.as<float>() + column);
  }
}

template <class T, int kCount>
HF_DEVICE gpu::Vector<T, kCount> normalised_vector(const gpu::Vector<T, kCount>& y, float factor,
                                                   const float (&weights)[kCount]) {
  float values[kCount];
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = normalised(y[i], factor, weights[i]);
  return gpu::Vector<T, kCount>::rounded(values);
}

}  // namespace hyperfuse::mhc
