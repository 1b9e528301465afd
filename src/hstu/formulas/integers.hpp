// Offsets and counts, as the caller stores them.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse::hstu {

// The limit on rows times heads, on sequences times heads, and on a sequence's length: kernels
// index work in 32 bits.
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 30U;

// A strided vector of int32 or int64; null if the call has none.
struct Integers {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool is_int64 = false;

  HF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HF_HOST_DEVICE int bytes() const { return is_int64 ? 8 : 4; }

  HF_HOST_DEVICE std::int64_t operator[](std::int64_t i) const { return at_offset(i * stride); }

  // For a tensor with more axes than one.
  HF_HOST_DEVICE std::int64_t at_offset(std::int64_t offset) const {
    return is_int64 ? static_cast<const std::int64_t*>(data)[offset]
                    : static_cast<const std::int32_t*>(data)[offset];
  }
};

HF_HOST_DEVICE bool are_valid_offsets(std::int64_t begin, std::int64_t end, std::int64_t rows) {
  return begin >= 0 && begin <= end && end <= rows;
}

// No sequence has a position outside these bounds.
HF_HOST_DEVICE int clamp_position(std::int64_t position) {
  if (position < 0) return 0;
  return static_cast<int>(position < kMaxCount ? position : kMaxCount);
}

}  // namespace hyperfuse::hstu
