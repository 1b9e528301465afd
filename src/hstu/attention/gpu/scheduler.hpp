// The tile scheduler. It runs on the device, where the sequence lengths are.
#pragma once

#include <type_traits>

#include "core/portable.hpp"
#include "hstu/attention/gpu/block_mask.hpp"
#include "hstu/attention/gpu/split_kv.hpp"

namespace hyperfuse::hstu {

// The rows of one sequence that a block keeps during its mainloop.
struct alignas(kAlignment) MTile {
  static constexpr int kNoSplit = -1;

  Sequence sequence;
  int first;  // Its first position in the sequence.
  int split;
  int padding[3] = {};  // nvcc would copy unnamed padding, and all before it, byte by byte.
};
static_assert(std::has_unique_object_representations_v<MTile>);

// How a pass divides sequences into M tiles.
struct Tiling {
  bool is_kv_pass;
  int rows, columns;  // Of an M tile, and of an N tile.
  int split_queries;  // Split-KV applies to sequences with at most this many queries.

  HF_HOST_DEVICE int count(const Sequence& sequence) const {
    if (sequence.first_query == sequence.length || sequence.length == 0) return 0;
    if (is_split(sequence)) return num_splits(sequence, split_queries);
    return ceil_div(sequence.length - (is_kv_pass ? 0 : sequence.first_query), rows);
  }

  // Under a causal mask, a higher `number` has more work.
  HF_HOST_DEVICE MTile tile(const Sequence& sequence, int number, int count) const {
    if (is_split(sequence)) return {sequence, sequence.first_query, number};
    // A context sees the whole history, so its tile has the most.
    if (!is_kv_pass && sequence.context > sequence.first_query)
      number = number + 1 < count ? number + 1 : 0;
    const int first =
        is_kv_pass ? (count - 1 - number) * rows : sequence.first_query + number * rows;
    return {sequence, first, MTile::kNoSplit};
  }

  HF_HOST_DEVICE bool is_split(const Sequence& sequence) const {
    return num_splits(sequence, split_queries) > 1;
  }
};

struct ScheduleState {
  int tiles;
  int work_tiles_taken;  // Starts at 0. Work tile i is head i % heads of M tile i / heads.
};

struct Schedule {
  int capacity;  // Any valid batch makes at most this many tiles.
  ScheduleState* state;
  MTile* tiles;
  BlockMask* block_masks = nullptr;  // One for each tile, if the call has key ranges.

  HF_HOST_DEVICE const BlockMask* block_mask(int tile) const {
    return block_masks == nullptr ? nullptr : block_masks + tile;
  }
};

// The index of a sequence's tile in the schedule of `count` sequences of `tiles` tiles each.
//
// Each sequence's longest tile goes first. Sequences follow one another, so that their rows stay in
// L2, but the last `interleaved` go round robin, so that the schedule ends on its shortest tiles.
HF_HOST_DEVICE int tile_order(int sequence, int tile, int count, int tiles, int interleaved) {
  const int round_robin = smaller(interleaved, count);
  const int sequential = count - round_robin;
  const int order = tiles - 1 - tile;
  return sequence < sequential ? sequence * tiles + order
                               : sequential * tiles + order * round_robin + (sequence - sequential);
}

struct PaddedResult {
  OutputRows rows;         // Of bytes.
  std::int64_t row_bytes;  // 0 if there is no such result.
};

// Queues a kernel that fills the schedule, longest sequences first, and zeroes the result rows
// before the first sequence and after the last. A sequence with a bad count gets no tile, and NaN
// in its rows. Bad offsets do that to every sequence. So no kernel goes out of bounds.
Schedule plan_schedule(const GpuAttentionParams& problem, Tiling tiling, PaddedResult one,
                       PaddedResult other, Call& call);

// The parts of that for the memory, and for key ranges.
Schedule allocate_schedule(const GpuAttentionParams& problem, Tiling tiling, Call& call);
void enqueue_block_masks(const GpuAttentionParams& problem, Tiling tiling, const Schedule& schedule,
                         Call& call);

}  // namespace hyperfuse::hstu
