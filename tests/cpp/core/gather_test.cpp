#include "core/gather.hpp"

#include <gtest/gtest.h>

namespace hyperfuse {
namespace {

TEST(StridedIndex, MergesAxesAndKeepsOffsets) {
  const StridedIndex index(Input{.sizes = {2, 1, 3, 4}, .strides = {-100, 7, 8, 2}});
  EXPECT_EQ(index.axes, 2);
  for (int i = 0; i < 24; ++i) EXPECT_EQ(index.offset(i), i / 12 * -100 + i % 12 * 2);
}

}  // namespace
}  // namespace hyperfuse
