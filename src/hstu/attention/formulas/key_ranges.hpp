// The caller's own limits on the keys that each query sees.
#pragma once

#include <cstdint>

#include "hstu/attention/formulas/mask.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMaxKeyRanges = 8;

// [rows of q, count, 2]. A query sees only keys whose position lies in one of its ranges.
struct KeyRanges {
  int count = 0;  // 0 if the call has none.
  Integers bounds = {};
  std::int64_t row_stride = 0, range_stride = 0;

  HF_HOST_DEVICE explicit operator bool() const { return count > 0; }

  HF_HOST_DEVICE Range at(int row, int number) const {
    const std::int64_t offset = row * row_stride + number * range_stride;
    return {clamp_position(bounds.at_offset(offset)),
            clamp_position(bounds.at_offset(offset + bounds.stride))};
  }

  // The first key from `key` on that one of these rows allows, or kNoPosition.
  int next(Range rows, int key) const {
    if (count == 0) return key;
    int found = kNoPosition;
    for (int row = rows.begin; row < rows.end && found > key; ++row) {
      for (int number = 0; number < count; ++number)
        found = smaller(found, next_in(at(row, number), key));
    }
    return found;
  }
};

}  // namespace hyperfuse::hstu
