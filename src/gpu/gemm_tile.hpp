// How Hopper's large GEMMs cut a result, for plans that ask whether a shape fills the card.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse::gpu {

struct GemmTile {
  static constexpr int kM = 128, kN = 256, kK = 64;
  static constexpr int kCluster = 2;  // Blocks, one above the other.

  // A result's tiles, of which a cluster takes one.
  static constexpr std::int64_t count(std::int64_t rows, std::int64_t columns) {
    return ceil_div(rows, kCluster * kM) * ceil_div(columns, kN);
  }

  // The share of a card's work that is useful, if that many clusters share each tile.
  static constexpr double efficiency(std::int64_t rows, std::int64_t columns, std::int64_t splits,
                                     int multiprocessors) {
    const std::int64_t clusters =
        round_up(count(rows, columns) * splits, multiprocessors / kCluster);
    return static_cast<double>(rows * columns * splits) /
           static_cast<double>(clusters * kCluster * kM * kN);
  }
};

}  // namespace hyperfuse::gpu
