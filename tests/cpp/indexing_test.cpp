// The GPU kernels' index arithmetic, where no GPU is needed to check it.
#include <gtest/gtest.h>

#include <set>

#include "core/gather.hpp"
#include "hstu/sweep/schedule.hpp"
#include "mhc/slicing.hpp"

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

TEST(Schedule, EveryTileHasItsOwnPlaceAndTheListEndsOnAFirstTile) {
  for (const int mingled : {1, 3, 50}) {
    for (int count = 1; count < 9; ++count) {
      for (int tiles = 1; tiles < 9; ++tiles) {
        std::set<int> places;
        for (int i = 0; i < count * tiles; ++i) {
          places.insert(hstu::tile_place(i / tiles, i % tiles, count, tiles, mingled));
        }
        ASSERT_EQ(std::ssize(places), count * tiles);
        ASSERT_EQ(*places.begin(), 0);
        ASSERT_EQ(*places.rbegin(), count * tiles - 1);
        ASSERT_EQ(hstu::tile_place(count - 1, 0, count, tiles, mingled), count * tiles - 1);
      }
    }
  }
}

TEST(StridedIndex, MergesAxesAndKeepsOffsets) {
  const StridedIndex index(Input{.sizes = {2, 1, 3, 4}, .strides = {-100, 7, 8, 2}});
  EXPECT_EQ(index.axes, 2);
  for (int i = 0; i < 24; ++i) EXPECT_EQ(index.offset(i), i / 12 * -100 + i % 12 * 2);
}

}  // namespace
}  // namespace hyperfuse
