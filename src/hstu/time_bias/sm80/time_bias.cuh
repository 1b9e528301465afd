// What the time bias's two kernels share.
#pragma once

#include "gpu/launch.cuh"
#include "hstu/common/gpu/buckets.cuh"
#include "hstu/time_bias/params.hpp"

namespace hyperfuse::hstu::sm80 {

// A block serves a group of this many layers, and computes each bucket once for all of them.
inline constexpr int kGroupLayers = 8;

HF_DEVICE void copy_edges(float* edges, const Buckets& buckets) {
  for (auto i = static_cast<int>(threadIdx.x); i <= buckets.scale.last; i += blockDim.x) {
    edges[i] = buckets.edges[i];
  }
}

// K + 1 if either timestamp is not finite.
template <class Time>
HF_DEVICE int bucket_of(const EventPairs& pairs, BucketScale scale, const float* edges,
                        std::int64_t sequence, int row, int column) {
  if constexpr (std::is_floating_point_v<Time>) {
    if (!isfinite(pairs.time<Time>(sequence, row)) ||
        !isfinite(pairs.time<Time>(sequence, column))) {
      if (row == column) {
        pairs.errors.report(bad(Bad::event_time, sequence * pairs.size + row, 0, 0, 0,
                                pairs.time<Time>(sequence, row)));
      }
      return scale.last + 1;
    }
  }
  return bucket_at<Time>(scale, edges, pairs.time_between<Time>(sequence, row, column));
}

}  // namespace hyperfuse::hstu::sm80
