// The GPU kernels' list of work, planned on the device because that is where the lengths are.
#pragma once

#include "core/call.hpp"
#include "core/portable.hpp"
#include "hstu/problem.hpp"

namespace hyperfuse::hstu {

// A run of one sequence's queries.
struct alignas(kAlignment) QueryTile {
  int first_row;  // The sequence's.
  int length;
  int first_query;
  int sequence;
};

struct ScheduleState {
  int tiles;
  int items_taken;  // Starts at 0. Item i is tile i / heads of head i % heads.
};

struct Schedule {
  int queries_per_tile;
  int capacity;  // Any valid offsets make at most this many tiles.
  ScheduleState* state;
  QueryTile* tiles;
};

// The place of a sequence's tile among those of `count` sequences of `tiles` tiles each.
//
// Later queries have more keys, so they go first. Sequences follow each other, so that their keys
// stay in L2, except that the last `mingled` take turns: the list then ends on its shortest work.
HF_HOST_DEVICE int tile_place(int sequence, int tile, int count, int tiles, int mingled) {
  const int turns = mingled < count ? mingled : count;
  const int alone = count - turns;
  const int order = tiles - 1 - tile;
  return sequence < alone ? sequence * tiles + order
                          : alone * tiles + order * turns + (sequence - alone);
}

// Queues a kernel that fills the schedule, longest sequences first, and zeroes the rows of `out`
// that are in none. Offsets that fall or leave the rows give an empty schedule, so no kernel goes
// out of bounds.
Schedule plan_schedule(const Attention& problem, int queries_per_tile, Call& call);

}  // namespace hyperfuse::hstu
