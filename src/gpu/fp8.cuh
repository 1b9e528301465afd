// Conversions of float8_e4m3fn. Before sm_89, CUDA's headers emulate them.
#pragma once

#include <cuda_fp8.h>

#include "gpu/vector.cuh"

namespace hyperfuse::gpu {

// Converting a float to it saturates.
using fp8 = __nv_fp8_e4m3;

// The kFullVector<T> values in the bytes of `words`. Every type holds them exactly.
template <class T>
HF_DEVICE Vector<T, kFullVector<T>> widen_fp8(const std::uint32_t* words) {
  Vector<T, kFullVector<T>> wide;
  HF_UNROLL
  for (int pair = 0; pair < kFullVector<T> / 2; ++pair) {
    const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(
        static_cast<__nv_fp8x2_storage_t>(words[pair / 2] >> 16 * (pair % 2)), __NV_E4M3);
    const float2 floats = __half22float2(halves);
    if constexpr (std::is_same_v<T, fp16>) {
      wide.words[pair] = halves.x | std::uint32_t{halves.y} << 16U;
    } else if constexpr (std::is_same_v<T, bf16>) {
      wide.words[pair] = pack<T>(floats.x, floats.y);
    } else {
      wide.words[2 * pair] = __float_as_uint(floats.x);
      wide.words[2 * pair + 1] = __float_as_uint(floats.y);
    }
  }
  return wide;
}

}  // namespace hyperfuse::gpu
