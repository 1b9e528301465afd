// Reductions in a fixed order, for bitwise repeatable results.
#pragma once

#include "gpu/launch.cuh"

namespace hyperfuse::gpu {

// All-reduce within each group of `kLanes` lanes.
template <int kLanes = kWarpSize>
HF_DEVICE float warp_reduce_sum(float value) {
  HF_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

HF_DEVICE int inclusive_warp_sum(int value) {
  HF_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// Reduce-scatter over four lanes: the lane with t = lane % 4 gets the sum of their values[t].
// `partners` are the lanes with t ^ 1 and t ^ 2.
HF_DEVICE float quad_reduce_scatter(const float* values, const int (&partners)[2]) {
  const auto exchange = [&](int round, float low, float high) {
    const bool keeps_high = (lane_index() >> round & 1) != 0;
    return (keeps_high ? high : low) +
           __shfl_sync(kAllLanes, keeps_high ? low : high, partners[round]);
  };
  const float low = exchange(0, values[0], values[1]);
  return exchange(1, low, exchange(0, values[2], values[3]));
}

// The same for four consecutive lanes.
HF_DEVICE float quad_reduce_scatter(const float* values) {
  return quad_reduce_scatter(values, {lane_index() ^ 1, lane_index() ^ 2});
}

// Reduce-scatter over the eight lanes with one lane % 4, which share an accumulator's columns. Each
// gets the sum of their values[lane / 4].
HF_DEVICE float column_reduce_scatter(float (&values)[8]) {
  HF_UNROLL
  for (int half = 4; half > 0; half /= 2) {
    const bool keeps_high = (lane_index() & 4 * half) != 0;
    HF_UNROLL
    for (int i = 0; i < half; ++i) {
      const float low = values[i];
      const float high = values[half + i];
      values[i] =
          (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, 4 * half);
    }
  }
  return values[0];
}

HF_DEVICE void operator+=(float2& sum, float2 term) { sum = {sum.x + term.x, sum.y + term.y}; }

HF_DEVICE void operator+=(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// Adds `kCount` values, `kStride` apart, to `sum`, first to last.
template <int kCount, int kStride = 1, class Value>
HF_DEVICE void accumulate(Value& sum, const Value* first) {
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) sum += first[i * kStride];
}

// Adds `count` parts, `stride` apart, first to last. `kBatch` loads are in flight together.
template <int kBatch, class Value, class Stride>
HF_DEVICE Value add_in_order(const Value* parts, int count, Stride stride) {
  Value sum{};
  HF_NO_UNROLL
  for (int first = 0; first < count; first += kBatch) {
    Value batch[kBatch];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = first + i < count ? parts[(first + i) * stride] : Value{};
    }
    accumulate<kBatch>(sum, batch);
  }
  return sum;
}

// Block-wide reduction of `kCount` values. Declare it __shared__.
template <int kCount, int kMaxThreads>
class BlockSums {
 public:
  // All threads call this.
  HF_DEVICE void add(const float* values) {
    __syncthreads();  // Waits for readers of the previous totals.
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float sum = warp_reduce_sum(values[i]);
      if (lane_index() == 0) warps_[threadIdx.x / kWarpSize][i] = sum;
    }
    __syncthreads();
  }

  HF_DEVICE float total(int i) const {
    return add_in_order<kMaxThreads / kWarpSize>(&warps_[0][i],
                                                 static_cast<int>(blockDim.x / kWarpSize), kCount);
  }

 private:
  float warps_[kMaxThreads / kWarpSize][kCount];
};

}  // namespace hyperfuse::gpu
