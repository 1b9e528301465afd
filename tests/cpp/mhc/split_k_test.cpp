#include "mhc/gpu/split_k.hpp"

#include <gtest/gtest.h>

namespace hyperfuse {
namespace {

TEST(Slicing, GroupsCoverEveryWidthAndNoneIsEmpty) {
  for (std::int64_t width = 1; width <= 20000; ++width) {
    const mhc::Slicing slicing(width);
    ASSERT_EQ(slicing.slice_columns % mhc::kChunkColumns, 0) << width;
    ASSERT_LE(2 * slicing.slice_columns, mhc::kMaxGroupColumns) << width;
    ASSERT_LT(slicing.first_column(slicing.groups - 1), width);
    ASSERT_GE(slicing.first_column(slicing.groups), width);
    ASSERT_EQ(slicing.groups <= 16, width <= 8192) << width;
  }
}

}  // namespace
}  // namespace hyperfuse
