#pragma once

#include "gpu/launch.cuh"
#include "hstu/common/cache.hpp"

namespace hyperfuse::hstu::sm80 {

HF_DEVICE std::uint64_t sum_over_warp(std::uint64_t term) {
  HF_UNROLL
  for (int distance = 1; distance < gpu::kWarpSize; distance *= 2)
    term += __shfl_xor_sync(gpu::kAllLanes, term, distance);
  return term;
}

// By a whole warp. It is 0 for null.
HF_DEVICE std::int64_t checksum_of(const std::int64_t* parts) {
  if (parts == nullptr) return 0;
  return static_cast<std::int64_t>(
      sum_over_warp(sum_of_parts(parts, gpu::lane_index(), gpu::kWarpSize)));
}

}  // namespace hyperfuse::hstu::sm80
