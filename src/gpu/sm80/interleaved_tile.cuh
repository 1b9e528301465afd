// A shared-memory tile of 16-bit values that ldmatrix reads without bank conflicts.
//
// Rows with the same remainder modulo 8 lie together, and each such group is padded. That takes
// less memory than padding every row, and unlike a swizzle it leaves all offsets constant.
#pragma once

#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "ptx/async_copy.cuh"

namespace hyperfuse::gpu::sm80 {

template <class T, int kRows, int kColumns>
struct alignas(kAlignment) InterleavedTile {
  static constexpr int kUnit = kFullVector<T>;
  static constexpr int kRowBytes = kColumns * sizeof(T);
  static constexpr int kGroupBytes = kRows / 8 * kRowBytes + kAlignment;

  std::byte bytes[8 * kGroupBytes];

  // It is linear in rows that are multiples of 8.
  static HF_DEVICE constexpr unsigned offset(unsigned row, unsigned column) {
    return row % 8 * kGroupBytes + row / 8 * kRowBytes + column * sizeof(T);
  }

  // Issues the block's copies. Rows from `rows` on and columns from `width` on are zero.
  template <int kThreads>
  HF_DEVICE void load(const T* first, std::int64_t stride, int rows, int width) {
    constexpr int kRowThreads = kColumns / kUnit;
    constexpr int kRowsAtOnce = kThreads / kRowThreads;
    const unsigned thread = unhoisted_thread_index();
    const auto row = static_cast<int>(thread / kRowThreads);
    const auto column = static_cast<int>(thread % kRowThreads * kUnit);
    if (kRowsAtOnce > kRows && row >= kRows) return;
    const int rows_left = column < width ? rows - row : 0;
    const T* source = first + row * stride + column;
    // A copy of part of a unit takes several times the instructions.
    if (width % kUnit != 0) [[unlikely]] {
      const int size = min(width - column, kUnit) * static_cast<int>(sizeof(T));
      HF_NO_UNROLL
      for (int step = 0; step < kRows; step += kRowsAtOnce, source += kRowsAtOnce * stride)
        ptx::cp_async(step < rows_left ? size : 0, bytes + offset(row + step, column), source);
      return;
    }
    const std::uint32_t target = address() + offset(row, column);
    HF_UNROLL
    for (int step = 0; step < kRows; step += kRowsAtOnce, source += kRowsAtOnce * stride)
      ptx::cp_async_or_zeros(step < rows_left, target + offset(step, 0), source);
  }

  // A lane's address for ldmatrix on the first 16 x 16 block, as an A operand or a transposed B.
  HF_DEVICE std::uint32_t block_address() const {
    const int lane = unhoisted_lane_index();
    return address() + offset(lane % 16, lane / 16 * kUnit);
  }

  // The same for two B operands, of which mma needs each in neighbouring registers.
  HF_DEVICE std::uint32_t b_operand_address() const {
    const int lane = unhoisted_lane_index();
    return address() + offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * kUnit);
  }

 private:
  HF_DEVICE std::uint32_t address() const {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(bytes));
  }
};

}  // namespace hyperfuse::gpu::sm80
