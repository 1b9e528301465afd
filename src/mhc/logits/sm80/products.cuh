// What the three matrix products of `logits` share. A warp reads its operands from global memory in
// runs of 8 columns, and multiplies them in tf32 parts. Lane 4 g + t is named as in ptx/mma.cuh.
#pragma once

#include "gpu/rows.cuh"
#include "gpu/sm80/tile.cuh"
#include "mhc/logits/params.hpp"

namespace hyperfuse::mhc::sm80::product {

using gpu::kRun, gpu::Run;
using Fp32Operand = gpu::sm80::OperandA<float>;

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * gpu::kWarpSize;
// A warp has four tiles of 8 tokens at a time, and of 8 rows of `fn`.
inline constexpr int kTiles = 4;
inline constexpr int kWarpTokens = 8 * kTiles;
inline constexpr int kWarpRows = 8 * kTiles;

HF_DEVICE int lane_g() { return gpu::lane_index() / 4; }
HF_DEVICE int lane_t() { return gpu::lane_index() % 4; }

// [rows, width]. What lies outside reads as zero, and is not written.
template <class T, bool kIsWhole>
struct Matrix {
  T* values;
  std::int64_t rows, width;

  HF_DEVICE auto load(std::int64_t row, std::int64_t column) const {
    return gpu::load_run<kIsWhole, std::remove_const_t<T>>(values + row * width + column,
                                                           left(row, column));
  }

  HF_DEVICE void store(std::int64_t row, std::int64_t column, const float (&run)[kRun]) const {
    gpu::store_run<kIsWhole>(values + row * width + column, left(row, column), run);
  }

  HF_DEVICE int left(std::int64_t row, std::int64_t column) const {
    return row < rows && column < width ? static_cast<int>(min(width - column, std::int64_t{kRun}))
                                        : 0;
  }
};

// sum += a b, where `a` has values of type T. tf32 holds a 16-bit one exactly.
template <class T>
HF_DEVICE void multiply(float (&sum)[4], const float (&a)[4], float first_b, float second_b) {
  const std::uint32_t words[4] = {__float_as_uint(a[0]), __float_as_uint(a[1]),
                                  __float_as_uint(a[2]), __float_as_uint(a[3])};
  const std::uint32_t b0 = __float_as_uint(first_b);
  const std::uint32_t b1 = __float_as_uint(second_b);
  if constexpr (sizeof(T) == 2) {
    ptx::mma_tf32(sum, words, Fp32Operand::low_part(b0), Fp32Operand::low_part(b1));
    ptx::mma_tf32(sum, words, Fp32Operand::high_part(b0), Fp32Operand::high_part(b1));
  } else {
    Fp32Operand(words).multiply_into(sum, b0, b1);
  }
}

// Calls add_step(a sum, step) for a few steps. The tensor cores truncate, so their chain ends
// there.
template <int kSteps>
HF_DEVICE void add_chain(float (&sum)[4], auto add_step) {
  float chain[4] = {};
  HF_UNROLL
  for (int step = 0; step < kSteps; ++step) add_step(chain, step);
  HF_UNROLL
  for (int i = 0; i < 4; ++i) sum[i] += chain[i];
}

}  // namespace hyperfuse::mhc::sm80::product
