// Shared-memory tiles, and a warp's GEMMs on them with mma.sync.
#pragma once

#include <type_traits>

#include "core/pointer.hpp"
#include "core/range.hpp"
#include "gpu/accumulator.cuh"
#include "gpu/vector.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::gpu::sm80 {

// Starts to fill 16 bytes with `count` floats from any address, and then zeros.
HF_DEVICE void load_unaligned(float* target, const float* source, int count) {
  HF_UNROLL
  for (int i = 0; i < kFullVector<float>; ++i)
    ptx::cp_async_word(i < count, target + i, source + i);
}

template <class T, int kRows, int kColumns>
struct alignas(kAlignment) Tile {
  static constexpr int kUnit = kFullVector<T>;
  static constexpr int kRowBytes = (kColumns + kUnit) * sizeof(T);

  T rows[kRows][kColumns + kUnit];  // The padding avoids bank conflicts.

  // Issues the block's cp.async copies. Row r comes from `first` + r `stride` if it is in
  // `existing`. Other rows, and columns from `width` on, are zero. Only fp32 may be unaligned.
  template <int kThreads>
  HF_DEVICE void load(const T* first, std::int64_t stride, Range existing, int width) {
    constexpr int kUnits = kColumns / kUnit;
    static_assert(kThreads % kUnits == 0);
    const int column = static_cast<int>(threadIdx.x % kUnits) * kUnit;
    const int bytes = min(width - column, kUnit) * static_cast<int>(sizeof(T));
    HF_NO_UNROLL
    for (int row = static_cast<int>(threadIdx.x / kUnits); row < kRows; row += kThreads / kUnits) {
      const bool exists = bytes > 0 && existing.holds({row, row + 1});
      if constexpr (sizeof(T) == 4) {
        if (!InputRows{{first}, stride}.is_aligned_to(kAlignment, sizeof(T))) [[unlikely]] {
          load_unaligned(&rows[row][column], first + row * stride + column, exists ? bytes / 4 : 0);
          continue;
        }
      }
      ptx::cp_async(exists ? bytes : 0, &rows[row][column],
                    exists ? first + row * stride + column : first + existing.begin * stride);
    }
  }

  // The row's 16 bytes of that number.
  HF_DEVICE void* unit(int row, int number) { return &rows[row][number * kUnit]; }

  template <int kPartRows>
  HF_DEVICE const Tile<T, kPartRows, kColumns>& part(int first_row) const {
    return *reinterpret_cast<const Tile<T, kPartRows, kColumns>*>(rows[first_row]);
  }

  // This lane's address for ptx::ldmatrix on the 16 rows by 32 bytes there.
  HF_DEVICE const T* block(int first_row, int first_column) const {
    const int lane = lane_index();
    return &rows[first_row + lane % 16][first_column + lane / 16 * kUnit];
  }

  HF_DEVICE void load_block(std::uint32_t (&words)[4], int first_row, int first_column) const {
    ptx::ldmatrix(words, __cvta_generic_to_shared(block(first_row, first_column)));
  }

  // The same block as two B operands, of which mma needs each in neighbouring registers.
  HF_DEVICE void load_b_operands(std::uint32_t (&words)[4], int first_row, int first_column) const {
    const int lane = lane_index();
    const T* unit =
        &rows[first_row + lane / 16 * 8 + lane % 8][first_column + lane / 8 % 2 * kUnit];
    ptx::ldmatrix(words, __cvta_generic_to_shared(unit));
  }
};

// The A operand of an mma: 16 rows by 32 bytes.
template <class T>
struct OperandA {
  using Element = T;
  // Tensor cores truncate their sums, so long chains drift further than fp32 allows.
  static constexpr bool kNeedsShortChains = false;

  std::uint32_t words[4];

  HF_DEVICE explicit OperandA(const std::uint32_t (&given)[4]) {
    HF_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = given[i];
  }

  HF_DEVICE void multiply_into(float (&sum)[4], std::uint32_t b0, std::uint32_t b1) const {
    if constexpr (std::is_same_v<T, bf16>) return ptx::mma_bf16(sum, words, b0, b1);
    ptx::mma_fp16(sum, words, b0, b1);
  }
};

// fp32 keeps its accuracy as three products of high and low tf32 parts.
template <>
struct OperandA<float> {
  using Element = float;
  static constexpr bool kNeedsShortChains = true;

  std::uint32_t high[4], low[4];

  HF_DEVICE explicit OperandA(const std::uint32_t (&given)[4]) {
    HF_UNROLL
    for (int i = 0; i < 4; ++i) {
      high[i] = high_part(given[i]);
      low[i] = low_part(given[i]);
    }
  }

  HF_DEVICE void multiply_into(float (&sum)[4], std::uint32_t b0, std::uint32_t b1) const {
    ptx::mma_tf32(sum, low, high_part(b0), high_part(b1));
    ptx::mma_tf32(sum, high, low_part(b0), low_part(b1));
    ptx::mma_tf32(sum, high, high_part(b0), high_part(b1));
  }

  // Rounds rather than truncates, so that the omitted low x low term is unbiased. A NaN survives in
  // the low part.
  static HF_DEVICE std::uint32_t high_part(std::uint32_t bits) {
    return (bits + 0x1000U) & 0xFFFFE000U;
  }

  static HF_DEVICE std::uint32_t low_part(std::uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high_part(bits)));
  }
};

// The same where an infinite factor must give an infinite sum. Its low part would be NaN, so only
// the product of the high parts gets it.
struct InfinityOperandA {
  using Element = float;
  static constexpr bool kNeedsShortChains = true;

  std::uint32_t high[4], finite_high[4], low[4];

  HF_DEVICE explicit InfinityOperandA(const std::uint32_t (&given)[4]) {
    HF_UNROLL
    for (int i = 0; i < 4; ++i) split(given[i], high[i], finite_high[i], low[i]);
  }

  HF_DEVICE void multiply_into(float (&sum)[4], std::uint32_t b0, std::uint32_t b1) const {
    std::uint32_t b_high[2];
    std::uint32_t b_finite_high[2];
    std::uint32_t b_low[2];
    split(b0, b_high[0], b_finite_high[0], b_low[0]);
    split(b1, b_high[1], b_finite_high[1], b_low[1]);
    ptx::mma_tf32(sum, low, b_finite_high[0], b_finite_high[1]);
    ptx::mma_tf32(sum, finite_high, b_low[0], b_low[1]);
    ptx::mma_tf32(sum, high, b_high[0], b_high[1]);
  }

 private:
  static HF_DEVICE void split(std::uint32_t bits, std::uint32_t& high, std::uint32_t& finite_high,
                              std::uint32_t& low) {
    const bool is_finite = fabsf(__uint_as_float(bits)) < 0x1.FFEp127F;  // Also once it is rounded.
    finite_high = is_finite ? OperandA<float>::high_part(bits) : 0;
    high = is_finite ? finite_high : bits;
    low = is_finite ? OperandA<float>::low_part(bits) : 0;
  }
};

// fp32 as one product of values that are rounded to tf32.
struct Tf32OperandA {
  using Element = float;
  static constexpr bool kNeedsShortChains = false;

  std::uint32_t words[4];

  HF_DEVICE explicit Tf32OperandA(const std::uint32_t (&given)[4]) {
    HF_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = ptx::to_tf32(__uint_as_float(given[i]));
  }

  HF_DEVICE void multiply_into(float (&sum)[4], std::uint32_t b0, std::uint32_t b1) const {
    ptx::mma_tf32(sum, words, ptx::to_tf32(__uint_as_float(b0)), ptx::to_tf32(__uint_as_float(b1)));
  }
};

// The accumulator of columns 8 `index` and on.
template <int kCount>
HF_DEVICE auto accumulator(float (&sums)[kCount], int index) -> float (&)[4] {
  return *reinterpret_cast<float (*)[4]>(&sums[4 * index]);
}

// products += a b^T, over the first `width` columns
template <class Operand, class T, int kRows, int kColumns>
HF_DEVICE void gemm_qk(float (&products)[kRows / 2], const Tile<T, kWarpRows, kColumns>& a,
                       const Tile<T, kRows, kColumns>& b, int width) {
  constexpr int kStep = 2 * kFullVector<T>;
  HF_NO_UNROLL
  for (int first = 0; first < width; first += 2 * kStep) {
    float chain[kRows / 2] = {};
    auto& sums = Operand::kNeedsShortChains ? chain : products;
    HF_UNROLL
    for (int column = 0; column < 2 * kStep; column += kStep) {
      std::uint32_t words[4];
      a.load_block(words, 0, first + column);
      const Operand a_fragment(words);
      HF_UNROLL
      for (int row = 0; row < kRows; row += 16) {
        b.load_b_operands(words, row, first + column);
        a_fragment.multiply_into(accumulator(sums, row / 8), words[0], words[1]);
        a_fragment.multiply_into(accumulator(sums, row / 8 + 1), words[2], words[3]);
      }
    }
    if constexpr (Operand::kNeedsShortChains) {
      HF_UNROLL
      for (int i = 0; i < kRows / 2; ++i) products[i] += chain[i];
    }
  }
}

// sums += factors b, with `factors` in the accumulator layout
template <class Operand, class T, int kRows, int kColumns>
HF_DEVICE void gemm_pv(float (&sums)[kColumns / 2], const float (&factors)[kRows / 2],
                       const Tile<T, kRows, kColumns>& b) {
  HF_UNROLL
  for (int row = 0; row < kRows; row += 16) {
    const float* f = &factors[row / 2];
    const Operand a_fragment(
        {pack<T>(f[0], f[1]), pack<T>(f[2], f[3]), pack<T>(f[4], f[5]), pack<T>(f[6], f[7])});
    HF_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      std::uint32_t words[4];
      ptx::ldmatrix_transposed(words, b.block(row, column));
      a_fragment.multiply_into(accumulator(sums, column / 8), words[0], words[1]);
      a_fragment.multiply_into(accumulator(sums, column / 8 + 1), words[2], words[3]);
    }
  }
}

// fp32: a lane's two neighbouring factors are columns t and t + 4 of the mma's K axis.
template <class Operand, int kRows, int kColumns>
HF_DEVICE void gemm_pv(float (&sums)[kColumns / 2], const float (&factors)[kRows / 2],
                       const Tile<float, kRows, kColumns>& b) {
  HF_UNROLL
  for (int first = 0; first < kRows; first += 16) {
    const auto a_fragment = [&](int row) {
      const float* f = &factors[row / 2];
      return Operand({__float_as_uint(f[0]), __float_as_uint(f[2]), __float_as_uint(f[1]),
                      __float_as_uint(f[3])});
    };
    const Operand halves[2] = {a_fragment(first), a_fragment(first + 8)};
    HF_UNROLL
    for (int column = 0; column < kColumns; column += 8) {
      float chain[4] = {};
      HF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto value = [&](int row) {
          return __float_as_uint(
              b.rows[first + 8 * half + first_lane_column() + row][column + first_lane_row()]);
        };
        halves[half].multiply_into(chain, value(0), value(1));
      }
      HF_UNROLL
      for (int i = 0; i < 4; ++i) sums[column / 2 + i] += chain[i];
    }
  }
}

}  // namespace hyperfuse::gpu::sm80
