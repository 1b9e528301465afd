// How the GPU splits a token's projection. It depends on d alone, and every kernel adds the parts
// in the same order, so a token's bits do not depend on the batch or on the kernel that ran.
//
// The d columns fall into *groups*. One stream's half of a group is a *slice*, which one warp sums
// in *chunks*. A group's 2 n slices are added in order, and then the groups in order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse::mhc {

inline constexpr int kChunkColumns = 32;
inline constexpr int kMaxSliceChunks = 8;
inline constexpr int kMaxGroupColumns = 2 * kMaxSliceChunks * kChunkColumns;

// The shape of one matrix instruction's result: rows of `fn` by tokens.
inline constexpr int kRowsPerTile = 8;
inline constexpr int kTokensPerTile = 8;

struct Slicing {
  int groups;
  int slice_columns;  // Whole chunks. The last group's slices may end early or be empty.

  explicit constexpr Slicing(std::int64_t width) {
    // On Hopper a group is a block of a cluster, which needs at least two. Only one cluster of 9 to
    // 16 fits in each part of the chip, so it might as well be the largest.
    std::int64_t wanted = std::max<std::int64_t>(ceil_div(width, kMaxGroupColumns), 2);
    if (wanted > 8 && wanted < 16) wanted = 16;
    slice_columns = static_cast<int>(round_up(ceil_div(width, 2 * wanted), kChunkColumns));
    groups = static_cast<int>(ceil_div(width, 2 * slice_columns));
  }

  HF_HOST_DEVICE constexpr std::int64_t first_column(int group, int half = 0) const {
    return (2 * std::int64_t{group} + half) * slice_columns;
  }
};

}  // namespace hyperfuse::mhc
