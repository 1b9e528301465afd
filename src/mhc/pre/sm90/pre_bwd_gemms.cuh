// The two GEMMs of pre_bwd.cu, on a warp's chunk of columns and a tile of tokens.
//
// In the streams, pair p of lane 4 g + t is columns 8 p + 2 t and 8 p + 2 t + 1 of token g. In `fn`
// that lane has column 8 p + g, in rows 2 t and 2 t + 1 of each tile of rows.
#pragma once

#include "mhc/pre/gpu/fn_gradient.cuh"

namespace hyperfuse::mhc::sm90::backward {

inline constexpr int kStreams = 4;
inline constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;

using RowParts = gpu::SplitPair[kRowTiles];

// One row and one stream of a chunk of `fn`, or of its gradient.
class FnRow {
 public:
  HF_DEVICE FnRow(const PreParams& pre, int rows, int odd, int stream, int chunk_start, int lane) {
    const int width = static_cast<int>(pre.width);
    const int row = rows * kRowsPerTile + 2 * (lane % 4) + odd;
    columns_left_ = row < pre.rows() ? width - chunk_start : 0;
    first_ = (row * kStreams + stream) * width + chunk_start + lane / 4;
  }

  HF_DEVICE bool has(int pair) const { return pair * kLaneColumns < columns_left_; }
  HF_DEVICE auto& at(auto* matrix, int pair) const {
    return (matrix + first_)[pair * kLaneColumns];
  }

 private:
  int columns_left_, first_;
};

// A warp's chunk of `fn`, in shared memory.
class ChunkOfFn {
 public:
  HF_DEVICE void load(const PreParams& pre, int chunk_start) {
    float weights[kStreams * kRowTiles * 2][kPairs];
    HF_UNROLL
    for (int i = 0; i < kStreams * kRowTiles * 2; ++i) {
      const FnRow row(pre, i / 2 % kRowTiles, i % 2, i / 2 / kRowTiles, chunk_start,
                      gpu::lane_index());
      HF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair)
        weights[i][pair] = row.has(pair) ? row.at(pre.fn.as<float>(), pair) : 0;
    }
    HF_UNROLL
    for (int i = 0; i < kStreams * kPairs; ++i) {
      const auto parts = [&](int rows) {
        const int first = (i % kStreams * kRowTiles + rows) * 2;
        return gpu::split(weights[first][i / kStreams], weights[first + 1][i / kStreams]);
      };
      first_rows_[i][gpu::lane_index()] = {parts(0).high, parts(1).high, parts(0).low,
                                           parts(1).low};
      last_rows_[i][gpu::lane_index()] = parts(2);
    }
  }

  // Adds dots . fn to a pair of columns of a stream. Rows 0 to 7 of A are the high parts of `dots`
  // and rows 8 to 15 the low parts.
  HF_DEVICE void add_product(float (&sum)[4], const RowParts& dots, int pair, int stream) const {
    const uint4 first = first_rows_[pair * kStreams + stream][gpu::lane_index()];
    const gpu::SplitPair last = last_rows_[pair * kStreams + stream][gpu::lane_index()];
    const std::uint32_t first_dots[4] = {dots[0].high, dots[0].low, dots[1].high, dots[1].low};
    ptx::mma_bf16(sum, first_dots, first.x, first.y);
    ptx::mma_bf16(sum, first_dots, first.z, first.w);
    ptx::mma_bf16_k8(sum, dots[2].high, dots[2].low, last.high);
    ptx::mma_bf16_k8(sum, dots[2].high, dots[2].low, last.low);
  }

 private:
  uint4 first_rows_[kPairs * kStreams][gpu::kWarpSize];  // Two tiles of rows: high, then low.
  gpu::SplitPair last_rows_[kPairs * kStreams][gpu::kWarpSize];
};

// A warp's chunk of the sum over tokens of dots (x) x, in registers.
template <class T>
class FnGradient {
 public:
  HF_DEVICE void begin_tile(const RowParts& dots) {
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows)
      dots_[rows] = {ptx::movmatrix(dots[rows].high), ptx::movmatrix(dots[rows].low)};
  }

  // A has two streams' columns by the tokens twice, once for each part of `dots`. Those need bf16's
  // range, so fp16 streams come as two bf16 parts, which hold them exactly.
  HF_DEVICE void add(int pair, const std::uint32_t (&x)[kStreams]) {
    HF_UNROLL
    for (int i = 0; i < kStreams; i += 2) {
      const auto multiply = [&](std::uint32_t first, std::uint32_t second) {
        HF_UNROLL
        for (int rows = 0; rows < kRowTiles; ++rows)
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

  HF_DEVICE void store(const PreParams& pre, int chunk_start, float* part, bool adds) const {
    const int lane = gpu::unhoisted_lane_index();
    HF_UNROLL
    for (int i = 0; i < kStreams * kRowTiles * 2; ++i) {
      const int odd = i % 2;
      const int rows = i / 2 % kRowTiles;
      const int stream = i / 2 / kRowTiles;
      const FnRow row(pre, rows, odd, stream, chunk_start, lane);
      HF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const float sum = sums_[pair][stream / 2][rows][stream % 2 * 2 + odd];
        // Only this thread adds there, so the order is fixed. The atomic spares it a wait.
        if (row.has(pair) && adds) atomicAdd(&row.at(part, pair), sum);
        if (row.has(pair) && !adds) row.at(part, pair) = sum;
      }
    }
  }

 private:
  RowParts dots_;  // Here lane 4 g + t has row g, for tokens 2 t and 2 t + 1.
  float sums_[kPairs][kStreams / 2][kRowTiles][4] = {};
};

}  // namespace hyperfuse::mhc::sm90::backward
