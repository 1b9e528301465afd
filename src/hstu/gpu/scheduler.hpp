// The GPU kernels' list of work, planned on the device because that is where the lengths are.
#pragma once

#include "core/call.hpp"
#include "core/portable.hpp"
#include "hstu/gpu/split_kv.hpp"
#include "hstu/params.hpp"

namespace hyperfuse::hstu {

// The rows of one sequence that a block owns.
struct alignas(kAlignment) OwnTile {
  static constexpr int kAllSlices = -1;

  Sequence sequence;
  int first;  // A position.
  int slice;
};

// How the sequences are cut into those.
struct Tiling {
  bool owns_keys;
  int rows;
  int sliced_queries;  // The most that a sequence which is cut into slices has.

  HF_HOST_DEVICE int count(const Sequence& sequence) const {
    if (sequence.first_query == sequence.length) return 0;
    if (is_sliced(sequence)) return slices_of(sequence, sliced_queries);
    return ceil_div(sequence.length - (owns_keys ? 0 : sequence.first_query), rows);
  }

  // Under a causal mask, a higher `number` has more work.
  HF_HOST_DEVICE OwnTile tile(const Sequence& sequence, int number, int count) const {
    if (is_sliced(sequence)) return {sequence, sequence.first_query, number};
    const int first =
        owns_keys ? (count - 1 - number) * rows : sequence.first_query + number * rows;
    return {sequence, first, OwnTile::kAllSlices};
  }

  HF_HOST_DEVICE bool is_sliced(const Sequence& sequence) const {
    return slices_of(sequence, sliced_queries) > 1;
  }
};

struct ScheduleState {
  int tiles;
  int items_taken;  // Starts at 0. Item i is tile i / heads of head i % heads.
};

struct Schedule {
  int capacity;  // Any valid batch makes at most this many tiles.
  ScheduleState* state;
  OwnTile* tiles;
};

// The place of a sequence's tile among those of `count` sequences of `tiles` tiles each.
//
// The tiles with most work go first. Sequences follow each other, so that their rows stay in L2,
// except that the last `mingled` take turns: the list then ends on its shortest work.
HF_HOST_DEVICE int tile_place(int sequence, int tile, int count, int tiles, int mingled) {
  const int turns = smaller(mingled, count);
  const int alone = count - turns;
  const int order = tiles - 1 - tile;
  return sequence < alone ? sequence * tiles + order
                          : alone * tiles + order * turns + (sequence - alone);
}

struct PaddedResult {
  Out rows;
  std::int64_t row_bytes;  // 0 if there is no such result.
};

// Queues a kernel that fills the schedule, longest sequences first, and zeroes the results' rows
// before the first sequence and after the last. A batch with a fault gives an empty schedule, so no
// kernel goes out of bounds.
Schedule plan_schedule(const Attention& problem, Tiling tiling, PaddedResult one,
                       PaddedResult other, Call& call);

}  // namespace hyperfuse::hstu
