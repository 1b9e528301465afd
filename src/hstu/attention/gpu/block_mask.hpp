// What the key ranges let one M tile see: two bits for each block of N positions.
#pragma once

#include <bit>
#include <cstdint>

#include "hstu/attention/formulas/mask.hpp"

namespace hyperfuse::hstu {

// A block is one N tile, or more in a sequence too long for that.
struct alignas(kAlignment) BlockMask {
  static constexpr int kWords = 15;

  int origin;  // The first block's position.
  int log2_block;
  std::uint32_t any[kWords];   // The ranges allow some pair,
  std::uint32_t full[kWords];  // or every pair.

  HF_HOST_DEVICE int block_of(int position) const { return (position - origin) >> log2_block; }

  HF_HOST_DEVICE bool is_full(int position) const {
    const int block = block_of(position);
    return (full[block / 32] >> block % 32 & 1U) != 0;
  }

  // The first position from this one on whose block is not empty, or kNoPosition.
  HF_HOST_DEVICE int next(int position) const {
    HF_NO_UNROLL
    for (int block = block_of(position); block < 32 * kWords; block = (block / 32 + 1) * 32) {
      const std::uint32_t left = any[block / 32] >> block % 32;
      if (left != 0) return larger(position, origin + ((block + lowest_bit(left)) << log2_block));
    }
    return kNoPosition;
  }

 private:
  static HF_HOST_DEVICE int lowest_bit(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __ffs(static_cast<int>(bits)) - 1;
#else
    return std::countr_zero(bits);
#endif
  }
};

}  // namespace hyperfuse::hstu
