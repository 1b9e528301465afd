#include "mhc/pre/gpu/split_k.hpp"

#include <gtest/gtest.h>

namespace hyperfuse {
namespace {

void expect_cover(std::int64_t width, int bytes, int streams) {
  const mhc::SplitK split_k(width, bytes, streams);
  EXPECT_EQ(split_k.split_columns % mhc::kChunkColumns, 0) << width;
  EXPECT_LE(split_k.split_columns, mhc::max_split_columns(bytes, streams)) << width;
  EXPECT_LT(split_k.first_column(split_k.groups - 1), width);
  EXPECT_GE(split_k.first_column(split_k.groups), width);
}

TEST(SplitK, GroupsCoverEveryWidthAndNoneIsEmpty) {
  for (std::int64_t width = 1; width <= 20000 && !HasFailure(); ++width) {
    for (const int streams : {2, 4, 8}) {
      expect_cover(width, 2, streams);
      expect_cover(width, 4, streams);
    }
    EXPECT_EQ(mhc::SplitK(width, 2, 4).groups <= mhc::kMaxCluster, width <= 8192) << width;
  }
}

}  // namespace
}  // namespace hyperfuse
