// Split-K for the projection. It depends on d, n and the type alone, and every kernel reduces in
// the same order, so a token's bits depend on neither the batch nor the kernel.
//
// The d columns are divided into groups, and each group in two halves. A split is one half of one
// stream, which a warp sums in chunks of 32 columns. A half's splits are added in order, then a
// group's two halves, and then the groups in order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse::mhc {

inline constexpr int kChunkColumns = 32;
inline constexpr int kMaxCluster = 16;  // Blocks, and so groups, in a cluster on Hopper.

// A block keeps all the rows of `fn` over a half in registers.
HF_HOST_DEVICE constexpr int max_split_columns(int element_bytes, int streams) {
  return (streams > 4 ? 128 : 512) / element_bytes;
}

// The shape of one matrix instruction's result: rows of `fn` by tokens.
inline constexpr int kRowsPerTile = 8;
inline constexpr int kTokensPerTile = 8;

struct SplitK {
  int groups;
  int split_columns;  // Whole chunks. The last group's splits may be short or empty.

  constexpr SplitK(std::int64_t width, int element_bytes, int streams) {
    // On Hopper each group is one block of a cluster, which needs at least two. A GPC holds only
    // one cluster of 9 to 16 blocks, so those sizes are rounded up to 16.
    std::int64_t wanted =
        std::max<std::int64_t>(ceil_div(width, 2 * max_split_columns(element_bytes, streams)), 2);
    if (wanted > 8 && wanted < 16) wanted = 16;
    split_columns = static_cast<int>(round_up(ceil_div(width, 2 * wanted), kChunkColumns));
    groups = static_cast<int>(ceil_div(width, 2 * split_columns));
  }

  HF_HOST_DEVICE constexpr int halves() const { return 2 * groups; }

  HF_HOST_DEVICE constexpr std::int64_t first_column(int group, int half = 0) const {
    return (2 * std::int64_t{group} + half) * split_columns;
  }
};

}  // namespace hyperfuse::mhc
