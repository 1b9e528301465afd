// A pair's time bucket on the GPU.
#pragma once

#include <type_traits>

#include "hstu/common/buckets.hpp"
#include "ptx/math.cuh"

namespace hyperfuse::hstu {

template <class Time = std::int64_t>
HF_DEVICE int bucket_at(const BucketScale& scale, const float* edges, float time_between) {
  const float gap = fabsf(time_between);
  // For floating-point gaps just above 1, lg2.approx is too coarse for a tiny divisor.
  return scale.bucket(edges, gap, std::is_integral_v<Time> ? ptx::log2(gap) : log2f(gap));
}

}  // namespace hyperfuse::hstu
