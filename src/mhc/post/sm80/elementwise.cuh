// The grid of the elementwise kernels: one warp for each 32 vectors of a token.
#pragma once

#include <cstdint>

#include "gpu/launch.cuh"
#include "mhc/post/params.hpp"

namespace hyperfuse::mhc::sm80 {

inline constexpr int kElementwiseWarps = 4;
inline constexpr int kElementwiseThreads = kElementwiseWarps * gpu::kWarpSize;

template <int kCount>
HF_HOST_DEVICE std::int64_t warps_per_token(const ProblemShape& shape) {
  return ceil_div(shape.width, gpu::kWarpSize * kCount);
}

template <int kCount>
std::int64_t elementwise_blocks(const ProblemShape& shape) {
  return ceil_div(shape.tokens * warps_per_token<kCount>(shape), kElementwiseWarps);
}

// Either may be past the end.
struct LaneCoord {
  std::int64_t token, column;
};

template <int kCount>
HF_DEVICE LaneCoord lane_coord(const ProblemShape& shape, std::int64_t block) {
  const std::int64_t warps = warps_per_token<kCount>(shape);
  const std::int64_t warp = block * kElementwiseWarps + threadIdx.x / gpu::kWarpSize;
  const std::int64_t token = warp / warps;
  return {token, ((warp - token * warps) * gpu::kWarpSize + gpu::lane_index()) * kCount};
}

}  // namespace hyperfuse::mhc::sm80
