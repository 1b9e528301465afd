#include "mhc/gpu/split_k.hpp"

#include <gtest/gtest.h>

namespace hyperfuse {
namespace {

TEST(SplitK, GroupsCoverEveryWidthAndNoneIsEmpty) {
  for (std::int64_t width = 1; width <= 20000; ++width) {
    const mhc::SplitK split_k(width);
    ASSERT_EQ(split_k.split_columns % mhc::kChunkColumns, 0) << width;
    ASSERT_LE(2 * split_k.split_columns, mhc::kMaxGroupColumns) << width;
    ASSERT_LT(split_k.first_column(split_k.groups - 1), width);
    ASSERT_GE(split_k.first_column(split_k.groups), width);
    ASSERT_EQ(split_k.groups <= 16, width <= 8192) << width;
  }
}

}  // namespace
}  // namespace hyperfuse
