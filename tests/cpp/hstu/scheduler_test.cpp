#include "hstu/attention/gpu/scheduler.hpp"

#include <gtest/gtest.h>

#include <set>

namespace hyperfuse {
namespace {

TEST(Schedule, EveryTileIsListedOnceAndTheListEndsOnAFirstTile) {
  for (const int interleaved : {1, 3, 50}) {
    for (int count = 1; count < 9; ++count) {
      for (int tiles = 1; tiles < 9; ++tiles) {
        std::set<int> orders;
        for (int i = 0; i < count * tiles; ++i) {
          orders.insert(hstu::tile_order(i / tiles, i % tiles, count, tiles, interleaved));
        }
        ASSERT_EQ(std::ssize(orders), count * tiles);
        ASSERT_EQ(*orders.begin(), 0);
        ASSERT_EQ(*orders.rbegin(), count * tiles - 1);
        ASSERT_EQ(hstu::tile_order(count - 1, 0, count, tiles, interleaved), count * tiles - 1);
      }
    }
  }
}

}  // namespace
}  // namespace hyperfuse
