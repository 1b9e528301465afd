// The two GEMMs of pre_bwd_fused.cu, on a warp's chunk of one stream and a tile of tokens.
//
// In the streams, lane 4 g + t has columns 8 t to 8 t + 7 of token g. In `fn` it has rows 2 t and
// 2 t + 1 of each tile of rows, and one column for each pair p: the (g % 2)th of pair p of the
// lanes with t = g / 2. Both GEMMs with the tokens' `dots` then use the streams' layout directly.
#pragma once

#include "mhc/pre/gpu/fn_gradient.cuh"

namespace hyperfuse::mhc::sm80::fused {

// One row and one stream of a chunk. d is a multiple of 8.
class FnRow {
 public:
  HF_DEVICE FnRow(const PreParams& pre, int row, int stream, std::int64_t chunk_start) {
    const std::int64_t column = chunk_start + lane_g() / 2 * kLaneColumns;
    exists_ = row < pre.rows() && stream < pre.streams && column < pre.width;
    at_ = (row * pre.streams + stream) * pre.width + column;
  }

  HF_DEVICE void load(float (&weights)[kPairs], const float* fn) const {
    const auto all = gpu::load_if<kLaneColumns>(exists_, fn + at_);
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair)
      weights[pair] = is_odd() ? all[2 * pair + 1] : all[2 * pair];
  }

  // Neighbours trade two values, so that each has four columns in a row.
  HF_DEVICE void store(const float (&sums)[kPairs], float* part, bool adds) const {
    const auto traded = [&](int i) {
      return __shfl_xor_sync(gpu::kAllLanes, is_odd() ? sums[i] : sums[2 + i], 4);
    };
    const float first = traded(0);
    const float second = traded(1);
    float4 run = is_odd() ? float4{first, sums[2], second, sums[3]}
                          : float4{sums[0], first, sums[1], second};
    if (!exists_) return;
    float4& target = reinterpret_cast<float4*>(part + at_)[is_odd() ? 1 : 0];
    using gpu::operator+=;
    if (adds) run += target;
    target = run;
  }

 private:
  static HF_DEVICE bool is_odd() { return lane_g() % 2 == 1; }

  bool exists_;
  std::int64_t at_;
};

// Two floats as sums of bf16 values, the largest first. Each part adds 8 significant bits.
template <int kParts>
struct PairParts {
  std::uint32_t parts[kParts];

  PairParts() = default;

  HF_DEVICE PairParts(float first, float second) {
    HF_UNROLL
    for (int i = 0; i < kParts; ++i) {
      parts[i] = gpu::pack<gpu::bf16>(first, second);
      first -= gpu::unpack<gpu::bf16>(parts[i], 0);
      second -= gpu::unpack<gpu::bf16>(parts[i], 1);
    }
  }

  HF_DEVICE std::uint32_t operator[](int i) const { return parts[i]; }

  HF_DEVICE PairParts transposed() const {
    PairParts result;
    HF_UNROLL
    for (int i = 0; i < kParts; ++i) result.parts[i] = ptx::movmatrix(parts[i]);
    return result;
  }
};

// Keeps the chunk of `fn` and of its gradient in registers. `dots` need bf16's range, so everything
// comes in bf16 parts. fp32 has three, and all the products that matter at its precision.
template <class T, int kRowTiles>
class FnGemms {
  static constexpr bool kIsWide = sizeof(T) == 4;
  using Parts = PairParts<kIsWide ? 3 : 2>;
  using ExactParts = std::conditional_t<std::is_same_v<T, gpu::bf16>, PairParts<1>, Parts>;

 public:
  // There are no registers for the third parts of `fn`.
  using SharedParts = std::uint32_t[kIsWide ? kRowTiles : 1][kIsWide ? gpu::kWarpSize : 1][kPairs];

  HF_DEVICE FnGemms(const PreParams& pre, int stream, std::int64_t chunk_start, SharedParts& third)
      : third_(third) {
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      float weights[2][kPairs];
      HF_UNROLL
      for (int odd = 0; odd < 2; ++odd)
        FnRow(pre, row_of(rows) + odd, stream, chunk_start).load(weights[odd], pre.fn.as<float>());
      HF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        fn_[rows][pair] = {weights[0][pair], weights[1][pair]};
        if constexpr (kIsWide) third[rows][gpu::lane_index()][pair] = fn_[rows][pair][2];
      }
    }
  }

  // Adds dots . fn to `grads`, and dots (x) x to the gradient of `fn`.
  HF_DEVICE void run(float (&grads)[kLaneColumns], const float* token_dots, const LaneChunk<T>& x) {
    ExactParts columns[kPairs];
    float products[kPairs][4] = {};
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      products[pair][0] = grads[2 * pair];
      products[pair][1] = grads[2 * pair + 1];
      if constexpr (std::is_same_v<T, gpu::bf16>) {
        columns[pair].parts[0] = ptx::movmatrix(x.words[pair]);
      } else {
        columns[pair] = ExactParts(x[2 * pair], x[2 * pair + 1]).transposed();
      }
    }
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      const auto two = gpu::load<2>(token_dots + row_of(rows));
      const Parts dots(two[0], two[1]);
      HF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        Parts fn = fn_[rows][pair];  // NOLINT(misc-const-correctness): fp32 changes it.
        if constexpr (kIsWide) fn.parts[2] = third_[rows][gpu::lane_index()][pair];
        multiply(products[pair], dots, fn);
      }
      const Parts by_rows = dots.transposed();
      HF_UNROLL
      for (int pair = 0; pair < kPairs; pair += 2)
        add_outer_products(sums_[rows][pair / 2], columns[pair], columns[pair + 1], by_rows);
    }
    HF_UNROLL
    for (int i = 0; i < kLaneColumns; ++i) grads[i] = split_dot(products[i / 2], i % 2);
  }

  // Begins a new sum.
  HF_DEVICE void store_gradient(const PreParams& pre, int stream, std::int64_t chunk_start,
                                float* part, bool adds) {
    HF_UNROLL
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      float row[kPairs];
      HF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        float& sum = sums_[i / 2][pair / 2][pair % 2 * 2 + i % 2];
        row[pair] = sum;
        sum = 0;
      }
      FnRow(pre, row_of(i / 2) + i % 2, stream, chunk_start).store(row, part, adds);
    }
  }

 private:
  static HF_DEVICE int row_of(int rows) { return rows * kRowsPerTile + 2 * lane_t(); }

  // Rows 0 to 7 of A and rows 8 to 15 are two parts of `dots`, and B is two parts of 8 rows of
  // `fn`.
  static HF_DEVICE void multiply(float (&sum)[4], const Parts& dots, const Parts& fn) {
    if constexpr (kIsWide) {  // One mma for these two would need a second copy of fn[0].
      ptx::mma_bf16_k8(sum, dots[0], dots[1], fn[2]);
      ptx::mma_bf16_k8(sum, dots[2], 0, fn[0]);
    }
    ptx::mma_bf16(sum, {dots[0], dots[1], dots[0], dots[1]}, fn[0], fn[1]);
  }

  // A has two pairs' columns by the tokens twice, once for each of two parts of `dots`.
  static HF_DEVICE void add_outer_products(float (&sums)[4], const ExactParts& first,
                                           const ExactParts& second, const Parts& dots) {
    const auto add = [&](float (&sum)[4], int part) {
      ptx::mma_bf16(sum, {first[part], second[part], first[part], second[part]}, dots[0], dots[1]);
    };
    if constexpr (kIsWide) {
      float product[4] = {};  // Added with rounding, which the tensor cores lack.
      ptx::mma_bf16(product, {first[0], second[0], first[2], second[2]}, dots[2], dots[0]);
      add(product, 1);
      add(product, 0);
      HF_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += product[i];
    } else {
      add(sums, 0);
      if constexpr (std::is_same_v<T, gpu::fp16>) add(sums, 1);
    }
  }

  const SharedParts& third_;
  Parts fn_[kRowTiles][kPairs];
  float sums_[kRowTiles][kPairs / 2][4] = {};
};

}  // namespace hyperfuse::mhc::sm80::fused
