// The norm of y, on a lane's vector of columns.
#pragma once

#include "gpu/reduce.cuh"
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

// y . x[i], for y before the norm. With them Hopper's backward needs no second pass over a token.
// Calls of 4 streams in a 16-bit type save them in the three floats that follow a token's sums, to
// 16 significant bits: the last is in the low bytes of the others.
struct DotsWithY {
  static constexpr int kFirstSaved = mix_count(4) + 1;
  static_assert(kFirstSaved + 3 == sums_stride(4));

  float values[4] = {};

  template <int N, class T>
  static HF_HOST_DEVICE bool are_saved(const PreParams& pre) {
    return N == 4 && sizeof(T) == 2 && pre.norm_weight && pre.saved;
  }

  template <int N, class T, int kCount>
  HF_DEVICE void add(const StreamVectors<N, T, kCount>& x, const gpu::Vector<T, kCount>& y) {
    HF_UNROLL
    for (int i = 0; i < smaller(N, 4); ++i) gpu::add_products(values[i], x.streams[i], y);
  }

  // Lane l gets the half-warp's sum for stream l % 4.
  HF_DEVICE float half_warp_sum() const {
    float sum = gpu::quad_reduce_scatter(values);
    sum += __shfl_xor_sync(gpu::kAllLanes, sum, 4);
    return sum + __shfl_xor_sync(gpu::kAllLanes, sum, 8);
  }

  // The whole warp calls it, and lane l has stream l % 4's.
  static HF_DEVICE void save_if(bool is_wanted, float dot, float* sums) {
    const int stream = gpu::lane_index() % 4;
    const std::uint32_t bits = __float_as_uint(dot);
    const std::uint32_t rounded = isfinite(dot) ? bits + 0x80U : bits;
    const std::uint32_t last = __shfl_sync(gpu::kAllLanes, rounded, 3, 4);
    if (is_wanted && stream < 3)
      sums[kFirstSaved + stream] =
          __uint_as_float((rounded & ~0xFFU) | (last >> (8 * stream + 8) & 0xFFU));
  }

  static HF_DEVICE DotsWithY load(const float* sums) {
    DotsWithY dots;
    std::uint32_t last = 0;
    HF_UNROLL
    for (int i = 0; i < 3; ++i) {
      const std::uint32_t bits = __float_as_uint(sums[kFirstSaved + i]);
      dots.values[i] = __uint_as_float(bits & ~0xFFU);
      last |= (bits & 0xFFU) << (8 * i + 8);
    }
    dots.values[3] = __uint_as_float(last);
    return dots;
  }
};

}  // namespace hyperfuse::mhc
