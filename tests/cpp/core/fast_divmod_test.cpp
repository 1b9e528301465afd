#include "core/fast_divmod.hpp"

#include <gtest/gtest.h>

#include <climits>

namespace hyperfuse {
namespace {

TEST(FastDivmod, IsExactAroundTheFirstAndLastMultiples) {
  for (const int divisor : {1, 2, 3, 7, 64, 641, 65537, (1 << 29) + 1, (1 << 30) - 1, 1 << 30}) {
    const FastDivmod by(divisor);
    const int last = INT_MAX / divisor * divisor;
    for (const int dividend : {0, divisor - 1, divisor, last - 1, last, INT_MAX}) {
      EXPECT_EQ(by.quotient(dividend), dividend / divisor) << dividend << " / " << divisor;
      EXPECT_EQ(by.remainder(dividend), dividend % divisor) << dividend << " % " << divisor;
    }
  }
}

}  // namespace
}  // namespace hyperfuse
