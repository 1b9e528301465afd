// The two GEMMs of pre_bwd_fused.cu, on a warp's chunk of columns and a tile of tokens.
#pragma once

#include "mhc/gpu/projection.cuh"

namespace hyperfuse::mhc::sm80::fused {

inline constexpr int kPairs = kLaneColumns / 2;

// Lane 4 g + t has rows 2 t and 2 t + 1 of each tile of rows.
template <class C>
using RowParts = gpu::SplitPair[C::kRowTiles];

HF_DEVICE int lane_g() { return gpu::lane_index() / 4; }
HF_DEVICE int lane_t() { return gpu::lane_index() % 4; }

// In `fn` and its gradient, lane 4 g + t has one column for each pair p: the (g % 2)th of pair p of
// the lanes with t = g / 2.
HF_DEVICE std::int64_t weight_column(std::int64_t chunk_start, int pair) {
  return chunk_start + lane_g() / 2 * kLaneColumns + 2 * pair + lane_g() % 2;
}

// A warp's chunk of `fn`, in shared memory.
template <class C>
class ChunkOfFn {
 public:
  HF_DEVICE void load(const PreParams& pre, std::int64_t chunk_start) {
#pragma unroll 4
    for (int i = 0; i < kPairs * C::kStreams; ++i) {
      const std::int64_t column = weight_column(chunk_start, i % kPairs);
      const auto weight = [&](int row) {
        const std::int64_t at = (row * C::kStreams + i / kPairs) * pre.width + column;
        return row < pre.rows() && column < pre.width ? pre.fn.as<float>()[at] : 0.0F;
      };
      HF_UNROLL
      for (int rows = 0; rows < C::kRowTiles; ++rows) {
        const int row = rows * kRowsPerTile + 2 * lane_t();
        parts_[i % kPairs][i / kPairs][rows][gpu::lane_index()] =
            gpu::split(weight(row), weight(row + 1));
      }
    }
  }

  // Adds dots . fn to a pair of columns of a stream. Rows 0 to 7 of A are the high parts of `dots`
  // and rows 8 to 15 the low parts, and B has 8 rows of `fn`, high then low.
  HF_DEVICE void add_product(float& even, float& odd, const RowParts<C>& dots, int pair,
                             int stream) const {
    float sum[4] = {even, odd};
    HF_UNROLL
    for (int rows = 0; rows < C::kRowTiles; ++rows) {
      const auto [high, low] = dots[rows];
      const gpu::SplitPair b = parts_[pair][stream][rows][gpu::lane_index()];
      ptx::mma_bf16(sum, {high, low, high, low}, b.high, b.low);
    }
    even = split_dot(sum, 0);
    odd = split_dot(sum, 1);
  }

 private:
  gpu::SplitPair parts_[kPairs][C::kStreams][C::kRowTiles][gpu::kWarpSize];
};

// A warp's chunk of the sum over tokens of dots (x) x, in registers.
template <class C>
class FnGradient {
 public:
  HF_DEVICE void begin_tile(const RowParts<C>& dots) {
    HF_UNROLL
    for (int rows = 0; rows < C::kRowTiles; ++rows)
      dots_[rows] = {ptx::movmatrix(dots[rows].high), ptx::movmatrix(dots[rows].low)};
  }

  // A has two streams' columns by the tokens twice, once for each part of `dots`. Those need bf16's
  // range, so fp16 streams come as two bf16 parts, which hold them exactly.
  HF_DEVICE void add(int pair, const std::uint32_t (&x)[C::kStreams]) {
    using T = typename C::T;
    HF_UNROLL
    for (int i = 0; i < C::kStreams; i += 2) {
      const auto multiply = [&](std::uint32_t first, std::uint32_t second) {
        HF_UNROLL
        for (int rows = 0; rows < C::kRowTiles; ++rows)
          ptx::mma_bf16(sums_[pair][i / 2][rows], {first, second, first, second}, dots_[rows].high,
                        dots_[rows].low);
      };
      const std::uint32_t first = ptx::movmatrix(x[i]);
      const std::uint32_t second = ptx::movmatrix(x[i + 1]);
      if constexpr (std::is_same_v<T, gpu::bf16>) {
        multiply(first, second);
      } else {
        const gpu::SplitPair of_first =
            gpu::split(gpu::unpack<T>(first, 0), gpu::unpack<T>(first, 1));
        const gpu::SplitPair of_second =
            gpu::split(gpu::unpack<T>(second, 0), gpu::unpack<T>(second, 1));
        multiply(of_first.high, of_second.high);
        multiply(of_first.low, of_second.low);
      }
    }
  }

  HF_DEVICE void store(const PreParams& pre, std::int64_t chunk_start, float* part) const {
    HF_UNROLL
    for (int i = 0; i < C::kStreams * C::kRowTiles * 2 * kPairs; ++i) {
      const int pair = i % kPairs;
      const int odd = i / kPairs % 2;
      const int rows = i / kPairs / 2 % C::kRowTiles;
      const int stream = i / kPairs / 2 / C::kRowTiles;
      const int row = rows * kRowsPerTile + 2 * lane_t() + odd;
      const std::int64_t column = weight_column(chunk_start, pair);
      if (row < pre.rows() && column < pre.width) {
        part[(row * C::kStreams + stream) * pre.width + column] =
            sums_[pair][stream / 2][rows][stream % 2 * 2 + odd];
      }
    }
  }

 private:
  RowParts<C> dots_;  // Here lane 4 g + t has row g, for tokens 2 t and 2 t + 1.
  float sums_[kPairs][C::kStreams / 2][C::kRowTiles][4] = {};
};

}  // namespace hyperfuse::mhc::sm80::fused
