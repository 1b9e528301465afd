// A warp's GEMM for the projection: 8 rows of `fn` times 8 tokens, a chunk of 32 columns at a time.
//
// Lane 4 g + t holds columns 8 t to 8 t + 7 of the chunk, both for row g and for token g. The mma
// numbers its K axis differently, but alike for both operands, so the sum is the same. Tensor cores
// keep too few bits of a weight, so each is split in two: the high parts are rows 0 to 7 of the A
// operand and the low parts rows 8 to 15.
#pragma once

#include <cstdint>

#include "gpu/reduce.cuh"
#include "gpu/rows.cuh"
#include "mhc/pre/gpu/split_k.hpp"
#include "mhc/pre/params.hpp"
#include "ptx/mma.cuh"

namespace hyperfuse::mhc {

inline constexpr int kLaneColumns = gpu::kRun;

template <class T>
using LaneChunk = gpu::Vector<T, kLaneColumns>;

// After each token in shared memory, it avoids bank conflicts between those that a warp reads
// together.
template <class T>
inline constexpr int kTokenPadding = sizeof(T) == 2 ? kChunkColumns : gpu::kFullVector<T>;

// Small weights would underflow fp16. So beside fp16 streams, a power of two brings the largest of
// each row of a split to 2^14 or more. Keep it in shared memory, one for each warp.
template <class T, int kRowTiles>
class RowScales {
 public:
  static constexpr bool kIsScaled = std::is_same_v<T, gpu::fp16>;

  // `load(rows, chunk)` gives the lane's weights in that tile of rows.
  template <int kChunks>
  HF_DEVICE void choose(auto load) {
    HF_NO_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      float largest = 0x1p-112F;  // Keeps the scale and its inverse normal.
#pragma unroll 4
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const LaneChunk<float> weights = load(rows, chunk);
        HF_UNROLL
        for (int i = 0; i < kLaneColumns; ++i) largest = fmaxf(largest, fabsf(weights[i]));
      }
      HF_UNROLL
      for (int distance = 1; distance < 4; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(gpu::kAllLanes, largest, distance));
      if (gpu::lane_index() % 4 == 0)
        inverses_[rows][gpu::lane_index() / 4] =
            __uint_as_float(((__float_as_uint(largest) >> 23U) - 14) << 23U);
    }
    __syncwarp();
  }

  // These are for the lane's row of a tile.
  HF_DEVICE float inverse(int rows) const {
    return kIsScaled ? inverses_[rows][gpu::lane_index() / 4] : 1;
  }
  HF_DEVICE float scale(int rows) const {
    return __uint_as_float((254U << 23U) - __float_as_uint(inverse(rows)));
  }

 private:
  float inverses_[kRowTiles][kRowsPerTile];
};

// A warp's split of `fn`, in registers, in two parts of the streams' 16-bit type.
template <class T, int kRowTiles, int kChunks>
class SplitWeights {
 public:
  HF_DEVICE SplitWeights(RowScales<T, kRowTiles>& scales, auto load) {
    constexpr bool kIsScaled = RowScales<T, kRowTiles>::kIsScaled;
    if constexpr (kIsScaled) scales.template choose<kChunks>(load);
    HF_UNROLL
    for (int i = 0; i < kRowTiles * kChunks; ++i) {
      const int rows = i / kChunks;
      const int chunk = i % kChunks;
      if (kIsScaled && i >= kRowTiles * kChunks - 8 && i % 2 == 0) gpu::scheduling_barrier(i);
      const LaneChunk<float> weights = load(rows, chunk);
      const float scale = scales.scale(rows);
      HF_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const auto [high, low] =
            gpu::split<T>(weights[2 * pair] * scale, weights[2 * pair + 1] * scale);
        parts_[chunk][pair / 2][rows][pair % 2 * 2] = high;
        parts_[chunk][pair / 2][rows][pair % 2 * 2 + 1] = low;
      }
    }
  }

  HF_DEVICE void multiply_into(float (&sums)[kRowTiles][4], int chunk,
                               const LaneChunk<T>& x) const {
    constexpr auto mma = std::is_same_v<T, gpu::bf16> ? ptx::mma_bf16 : ptx::mma_fp16;
    HF_UNROLL
    for (int i = 0; i < 2; ++i) {
      HF_UNROLL
      for (int rows = 0; rows < kRowTiles; ++rows)
        mma(sums[rows], parts_[chunk][i][rows], x.words[2 * i], x.words[2 * i + 1]);
    }
  }

 private:
  std::uint32_t parts_[kChunks][2][kRowTiles][4];
};

// For fp32 streams: tf32 parts of both operands.
template <int kRowTiles, int kChunks>
class SplitWeights<float, kRowTiles, kChunks> {
 public:
  HF_DEVICE SplitWeights(RowScales<float, kRowTiles>& /*scales*/, auto load) {
    HF_UNROLL
    for (int i = 0; i < kChunks * kRowTiles; ++i)
      weights_[i % kChunks][i / kChunks] = load(i / kChunks, i % kChunks);
  }

  HF_DEVICE void multiply_into(float (&sums)[kRowTiles][4], int chunk,
                               const LaneChunk<float>& x) const {
    // The shuffle keeps ptxas from holding both parts of every weight through the mainloop.
    const std::uint32_t mask = __shfl_sync(gpu::kAllLanes, 0xFFFFE000U, chunk);
    const auto high = [&](float value) { return __float_as_uint(value) & mask; };
    const auto low = [&](float value) {
      return __float_as_uint(value - __uint_as_float(high(value)));
    };
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      // Tensor cores truncate their sums, so long chains drift. This one ends with the chunk.
      float product[4] = {};
      HF_UNROLL
      for (int i = 0; i < kLaneColumns; i += 2) {
        const float pair[2] = {weights_[chunk][rows][i], weights_[chunk][rows][i + 1]};
        const std::uint32_t parts[4] = {high(pair[0]), low(pair[0]), high(pair[1]), low(pair[1])};
        ptx::mma_tf32(product, parts, low(x[i]), low(x[i + 1]));
        ptx::mma_tf32(product, parts, high(x[i]), high(x[i + 1]));
      }
      HF_UNROLL
      for (int i = 0; i < 4; ++i) sums[rows][i] += product[i];
    }
  }

 private:
  LaneChunk<float> weights_[kChunks][kRowTiles];
};

// Row g's dot product with token 2 t + `odd`, from an accumulator of `multiply_into`.
HF_DEVICE float split_dot(const float (&sum)[4], int odd) { return sum[odd] + sum[2 + odd]; }

// Token g's sum of squares over a split, from each lane's.
HF_DEVICE void store_squares(float& target, float of_lane) {
  const float sum = gpu::warp_reduce_sum<4>(of_lane);
  if (gpu::lane_index() % 4 == 0) target = sum;
}

// A token's sum from its halves' parts, which are `stride` apart.
template <class Value>
HF_DEVICE Value add_groups(const Value* parts, int groups, int stride) {
  using gpu::operator+=;
  constexpr int kBatch = 16;  // Groups whose loads are in flight together.
  Value sum{};
  HF_NO_UNROLL
  for (int first = 0; first < groups; first += kBatch, parts += 2 * kBatch * stride) {
    Value halves[2 * kBatch];
    HF_UNROLL
    for (int i = 0; i < 2 * kBatch; ++i)
      halves[i] = first + i / 2 < groups ? parts[i * stride] : Value{};
    HF_UNROLL
    for (int i = 0; i < 2 * kBatch; i += 2) {
      halves[i] += halves[i + 1];
      sum += halves[i];
    }
  }
  return sum;
}

}  // namespace hyperfuse::mhc
