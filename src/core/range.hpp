#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse {

// [begin, end). It is empty if `end` is not above `begin`.
template <class Int>
struct BasicRange {
  Int begin = 0, end = 0;

  HF_HOST_DEVICE Int size() const { return end - begin; }
  HF_HOST_DEVICE bool holds(BasicRange other) const {
    return begin <= other.begin && other.end <= end;
  }

  HF_HOST_DEVICE BasicRange within(BasicRange other) const {
    return {begin < other.begin ? other.begin : begin, end < other.end ? end : other.end};
  }
};

using Range = BasicRange<int>;
using Range64 = BasicRange<std::int64_t>;

}  // namespace hyperfuse
