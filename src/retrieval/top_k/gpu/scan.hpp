// A scan: some queries against some tiles of the table, whose scores never leave the registers.
//
// `top_k` scans the table in rounds. Each takes several times as many tiles as all before it,
// evenly spread, and lists only the scores that reach a query's threshold. A selection then keeps
// about k of those and raises the threshold. So a table in rising order lists no more than a random
// one.
#pragma once

#include "retrieval/top_k/params.hpp"

namespace hyperfuse::retrieval {

inline constexpr int kTileItems = 128;

// It starts as zeros.
struct QueryState {
  Key threshold;  // For `top_k`, no lower key can win. For `rank`, the target's key, if it has one.
  unsigned
      count;  // Of the candidates, even past the list's end; or of the items that beat the target.
  unsigned kept;                // The candidates that the last selection left.
  int has_overflowed, is_void;  // A void query has a bad value, or an excluded target.
};

// The tiles whose number is a multiple of `stride`, but not of `stride` `growth`.
struct Round {
  int stride = 1;
  int growth = 0;  // 0 leaves none out.
  int tiles = 0;

  HF_HOST_DEVICE int first_item(int i) const {
    return (growth == 0 ? i : i + i / (growth - 1) + 1) * stride * kTileItems;
  }
};

struct Scan {
  Embeddings embeddings;
  Round round;
  QueryState* states;
  Key* candidates;  // [T, capacity]; null for `rank`.
  int capacity;

  HF_HOST_DEVICE Key* candidates_of(int query) const {
    return candidates + std::int64_t{query} * capacity;
  }
};

// The blocks that share a tile of queries take the round's tiles in turn.
inline int blocks_per_query_tile(const Round& round, int query_tiles, int resident_blocks) {
  const int waves = query_tiles > resident_blocks / 8 ? 4 : 1;
  return larger(smaller(waves * resident_blocks / query_tiles, round.tiles), 1);
}

namespace sm90 {
void enqueue_scan(const Scan& scan, Call& call);
}

}  // namespace hyperfuse::retrieval
