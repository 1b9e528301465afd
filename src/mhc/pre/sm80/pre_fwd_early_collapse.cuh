// With many tokens the second pass would read the streams from memory again. So each block of the
// first pass has four more warps, which collapse a token as soon as every half of it is projected,
// while it is still in L2.
//
// The other blocks may not be resident, so a warp does not wait for them long after its own block
// has ended. The second pass collapses what it leaves.
#pragma once

#include <climits>

#include "mhc/pre/sm80/pre.hpp"
#include "mhc/pre/sm80/pre_fwd_collapse.cuh"

namespace hyperfuse::mhc::sm80 {

inline constexpr int kCollapseWarps = 4;
inline constexpr int kAllTiles = INT_MAX;

inline constexpr unsigned kPauseNanoseconds = 100;

// In shared memory, the tiles whose results are stored: by this block, and by all of its split.
struct Progress {
  int own, of_all;

  // A block that ran ahead would push its streams out of L2, so it waits for a short while.
  HF_DEVICE void advance(int tiles) {
    constexpr int kMostLead = 2;
    constexpr int kPolls = 20;
    __threadfence_block();
    atomicMax(&own, tiles);
    HF_NO_UNROLL
    for (int i = 0; i < kPolls && tiles != kAllTiles && atomicOr(&of_all, 0) < tiles - kMostLead;
         ++i)
      __nanosleep(kPauseNanoseconds);
  }
};

// The blocks of one token split take its tokens in turn, a token for each warp. So a block's warps
// are busy at different times, and one is nearly always free to publish the block's progress.
template <class T>
class EarlyCollapse {
 public:
  HF_DEVICE EarlyCollapse(const PreParams& pre, SplitK split_k, const Projected& projected,
                          int block, int warp)
      : pre_(pre), split_k_(split_k), projected_(projected), block_(block), warp_(warp) {}

  HF_DEVICE void run(Progress& progress) const {
    int number = warp_ * split_k_.halves() + block_ % split_k_.halves();
    int ready = 0;
    HF_NO_UNROLL
    for (; token(number) < pre_.tokens; number += warps()) {
      if (const int tile = number / kTokensPerTile; tile >= ready) {
        ready = wait_for(tile, progress);
        if (tile >= ready) break;
      }
      collapse(number);
    }
    if (gpu::lane_index() == 0) first_left() = number;
  }

  // In the second pass.
  HF_DEVICE void finish() const {
    HF_NO_UNROLL
    for (int number = first_left(); token(number) < pre_.tokens; number += warps())
      collapse(number);
  }

  // By one thread, which has synchronised with those that stored the tiles.
  static HF_DEVICE void publish(const Projected& projected, int tiles) {
    __threadfence();
    atomicMax(projected.tiles_done + blockIdx.x, tiles);
  }

 private:
  HF_DEVICE int warps() const { return split_k_.halves() * kCollapseWarps; }
  HF_DEVICE int token_split() const { return block_ / split_k_.halves(); }
  HF_DEVICE int& first_left() const {
    return projected_.first_left[block_ * kCollapseWarps + warp_];
  }

  HF_DEVICE std::int64_t token(int number) const {
    const std::int64_t tile = std::int64_t{number / kTokensPerTile} * projected_.token_splits;
    return (tile + token_split()) * kTokensPerTile + number % kTokensPerTile;
  }

  HF_DEVICE void collapse(int number) const {
    TokenCollapse<4, T, gpu::kFullVector<T>>(pre_, split_k_, token(number))
        .run_in_warp(projected_.parts);
  }

  // Returns how many tiles every half has stored. That is more than `tile`, unless it gave up.
  HF_DEVICE int wait_for(int tile, Progress& progress) const {
    constexpr int kLatePolls = 64;
    const int lane = gpu::lane_index();
    const volatile int* of_half = projected_.tiles_done + token_split() * split_k_.halves() +
                                  min(lane, split_k_.halves() - 1);
    int ready = 0;
    HF_NO_UNROLL
    for (int polls_left = kLatePolls, published = 0; polls_left > 0;) {
      const int own = __shfl_sync(gpu::kAllLanes, lane == 0 ? atomicOr(&progress.own, 0) : 0, 0);
      if (lane == 0 && own > published) publish(projected_, own);
      published = own;
      ready = __reduce_min_sync(gpu::kAllLanes, *of_half);
      if (lane == 0) atomicMax(&progress.of_all, ready);
      if (ready > tile) break;
      if (own == kAllTiles) --polls_left;
      __nanosleep(kPauseNanoseconds);
    }
    __threadfence();
    __syncwarp();
    return ready;
  }

  const PreParams& pre_;
  SplitK split_k_;
  const Projected& projected_;
  int block_, warp_;
};

}  // namespace hyperfuse::mhc::sm80
