#include "hstu/gpu/scheduler.hpp"

#include <gtest/gtest.h>

#include <set>

namespace hyperfuse {
namespace {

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

}  // namespace
}  // namespace hyperfuse
