// The grid of the column-wise kernels: a warp for each token and span of 32 vectors.
#pragma once

#include <cstdint>

#include "gpu/launch.cuh"
#include "mhc/params.hpp"

namespace hyperfuse::mhc::cuda {

inline constexpr int kSpanWarps = 4;
inline constexpr int kSpanThreads = kSpanWarps * gpu::kWarpSize;

template <int kCount>
HF_HOST_DEVICE std::int64_t spans_per_token(const Extent& extent) {
  return ceil_div(extent.width, gpu::kWarpSize * kCount);
}

template <int kCount>
std::int64_t span_blocks(const Extent& extent) {
  return ceil_div(extent.tokens * spans_per_token<kCount>(extent), kSpanWarps);
}

// Either may be past the end.
struct LanePlace {
  std::int64_t token, column;
};

template <int kCount>
HF_DEVICE LanePlace lane_place(const Extent& extent, std::int64_t block) {
  const std::int64_t spans = spans_per_token<kCount>(extent);
  const std::int64_t warp = block * kSpanWarps + threadIdx.x / gpu::kWarpSize;
  const std::int64_t token = warp / spans;
  return {token, ((warp - token * spans) * gpu::kWarpSize + gpu::lane_index()) * kCount};
}

}  // namespace hyperfuse::mhc::cuda
