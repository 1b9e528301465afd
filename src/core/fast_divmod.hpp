// Division by a setting, as a multiplication and a shift: a GPU has no integer divider.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse {

// The divisor is from 1 to 2^30, and no dividend is negative.
class FastDivmod {
 public:
  FastDivmod() = default;

  explicit FastDivmod(int divisor)
      : divisor_(divisor),
        shift_(31 + std::bit_width(static_cast<unsigned>(divisor - 1))),
        multiplier_(static_cast<std::uint32_t>(ceil_div(std::int64_t{1} << shift_, divisor))) {}

  HF_HOST_DEVICE int divisor() const { return divisor_; }

  HF_HOST_DEVICE int quotient(int dividend) const {
    return static_cast<int>(std::uint64_t{multiplier_} * static_cast<std::uint32_t>(dividend) >>
                            shift_);
  }

  HF_HOST_DEVICE int remainder(int dividend) const {
    return dividend - quotient(dividend) * divisor_;
  }

 private:
  int divisor_ = 1;
  unsigned shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

}  // namespace hyperfuse
