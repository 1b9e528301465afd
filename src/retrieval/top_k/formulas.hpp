// The order of a query's items as one integer, so that no two are equal.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portable.hpp"

namespace hyperfuse::retrieval {

// The high half rises with the score, and the low half falls with the item. No key is 0.
using Key = unsigned long long;  // The type of CUDA's atomics.

inline constexpr std::uint32_t kSign = 0x80000000U;

// The score must not be NaN.
HF_HOST_DEVICE Key key_of(float score, std::uint32_t item) {
  score += 0.0F;  // -0 equals 0.
  std::uint32_t bits = 0;
  std::memcpy(&bits, &score, sizeof(bits));
  return Key{(bits & kSign) != 0 ? ~bits : bits | kSign} << 32U | ~item;
}

HF_HOST_DEVICE std::uint32_t item_of(Key key) { return ~static_cast<std::uint32_t>(key); }

// It is -inf for anything below the keys, and NaN for anything above them.
HF_HOST_DEVICE float score_of(Key key) {
  constexpr std::uint32_t kLowest = 0x007FFFFFU;
  const auto high = static_cast<std::uint32_t>(key >> 32U);
  const std::uint32_t bits =
      (high & kSign) != 0 ? high ^ kSign : ~(high < kLowest ? kLowest : high);
  float score = 0;
  std::memcpy(&score, &bits, sizeof(score));
  return score;
}

// The least score with which an item after the key's own still beats it.
HF_HOST_DEVICE float score_above(Key key) { return score_of(key + (Key{1} << 32U)); }

}  // namespace hyperfuse::retrieval
