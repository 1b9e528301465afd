// A warp's GEMM for the projection: 8 rows of `fn` times 8 tokens, a chunk of 32 columns at a time.
//
// Lane 4 g + t holds columns 8 t to 8 t + 7 of the chunk, both for row g and for token g. The mma
// numbers its K axis differently, but alike for both operands, so the sum is the same. Tensor cores
// keep too few bits of a weight, so each is split in two: the high parts are rows 0 to 7 of the A
// operand and the low parts rows 8 to 15.
#pragma once

#include <cstdint>

#include "gpu/reduce.cuh"
#include "gpu/vector.cuh"
#include "mhc/gpu/split_k.hpp"
#include "mhc/params.hpp"
#include "ptx/mma.cuh"

namespace hyperfuse::mhc {

inline constexpr int kLaneColumns = 8;

template <class T>
using LaneChunk = gpu::Vector<T, kLaneColumns>;

// Zeros from `columns_left` on. If `kAligned`, that is a multiple of 8 and so is the address.
template <bool kAligned, class T>
HF_DEVICE LaneChunk<T> load_lane_chunk(const T* address, int columns_left) {
  if constexpr (kAligned) {
    return gpu::load_if<kLaneColumns>(columns_left > 0, address);
  } else {
    float values[kLaneColumns];
    HF_UNROLL
    for (int i = 0; i < kLaneColumns; ++i) {
      values[i] = i < columns_left ? static_cast<float>(address[i]) : 0.0F;
    }
    return LaneChunk<T>::rounded(values);
  }
}

// For 16-bit streams: bf16 parts, since fp16 ones of small weights would underflow.
template <class T, int kRowTiles>
class ChunkWeights {
 public:
  HF_DEVICE void set(int rows, const LaneChunk<float>& weights) {
    HF_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const auto [high, low] = gpu::split(weights[2 * pair], weights[2 * pair + 1]);
      parts_[pair / 2][rows][pair % 2 * 2] = high;
      parts_[pair / 2][rows][pair % 2 * 2 + 1] = low;
    }
  }

  HF_DEVICE void multiply_into(float (&sums)[kRowTiles][4], const LaneChunk<T>& x) const {
    HF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto multiply = [&](std::uint32_t first, std::uint32_t second) {
        HF_UNROLL
        for (int rows = 0; rows < kRowTiles; ++rows) {
          ptx::mma_bf16(sums[rows], parts_[i][rows], first, second);
        }
      };
      if constexpr (std::is_same_v<T, gpu::bf16>) {
        multiply(x.words[2 * i], x.words[2 * i + 1]);
      } else {
        // Two bf16 parts hold an fp16 value exactly.
        const gpu::BFloat16Parts first = gpu::split(x[4 * i], x[4 * i + 1]);
        const gpu::BFloat16Parts second = gpu::split(x[4 * i + 2], x[4 * i + 3]);
        multiply(first.high, second.high);
        multiply(first.low, second.low);
      }
    }
  }

 private:
  std::uint32_t parts_[2][kRowTiles][4];
};

// For fp32 streams: tf32 parts of both operands.
template <>
class ChunkWeights<float, 1> {
 public:
  HF_DEVICE void set(int /*rows*/, const LaneChunk<float>& weights) { weights_ = weights; }

  HF_DEVICE void multiply_into(float (&sums)[1][4], const LaneChunk<float>& x) const {
    // Tensor cores truncate their sums, so long chains drift. This one ends with the chunk.
    float product[4] = {};
    HF_UNROLL
    for (int i = 0; i < kLaneColumns; i += 2) {
      const std::uint32_t parts[4] = {high(weights_[i]), low(weights_[i]), high(weights_[i + 1]),
                                      low(weights_[i + 1])};
      ptx::mma_tf32(product, parts, low(x[i]), low(x[i + 1]));
      ptx::mma_tf32(product, parts, high(x[i]), high(x[i + 1]));
    }
    HF_UNROLL
    for (int i = 0; i < 4; ++i) sums[0][i] += product[i];
  }

 private:
  static HF_DEVICE std::uint32_t high(float value) { return __float_as_uint(value) & 0xFFFFE000U; }
  static HF_DEVICE std::uint32_t low(float value) {
    return __float_as_uint(value - __uint_as_float(high(value)));
  }

  LaneChunk<float> weights_;
};

// Row g's dot product with token 2 t + `odd`, from an accumulator of `multiply_into`.
HF_DEVICE float split_dot(const float (&sum)[4], int odd) { return sum[odd] + sum[2 + odd]; }

// Token g's sum of squares, from its four lanes' sums.
HF_DEVICE float split_squares(float squares) { return gpu::warp_reduce_sum<4>(squares); }

}  // namespace hyperfuse::mhc
