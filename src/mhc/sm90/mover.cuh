// A mover warp takes two tokens of every tile, a half-warp each, from loading to storing.
#pragma once

#include "mhc/columns.cuh"
#include "mhc/sm90/exchange.cuh"
#include "ptx/tma.cuh"

namespace hyperfuse::mhc::sm90 {

template <class T>
class Mover {
 public:
  HF_DEVICE Mover(const Block<T>& block, int mover) : block_(block), mover_(mover) {}

  HF_DEVICE void run() const {
    HF_NO_UNROLL
    for (int tile = 0; tile < kStages && block_.has_tile(tile); ++tile) load(tile, tile);
    const Exchange<T> exchange(block_, mover_);
    ptx::RingCursor<kStages> arriving;
    ptx::RingCursor<kStages> leaving;

    // Tile i + 1 is projected, and tile i's sums cross the cluster, while tile i - 1 is collapsed.
    HF_NO_UNROLL
    for (int tile = -1; block_.has_tile(tile - 1); ++tile) {
      if (block_.has_tile(tile + 1)) {
        block_.shared.loaded[arriving.slot][mover_].wait(arriving.lap);
        block_.shared.ready[(tile + 1) & 1].arrive_for_warp();
        arriving.advance();
      }
      float gate[kStreams];
      if (tile > 0) exchange.receive(tile - 1, gate);
      if (!block_.has_tile(tile)) {
        ptx::named_arrive(kSumsWritten, kThreads);
      } else if (tile >= 0) {
        exchange.send(tile);
      }
      if (tile > 0) {
        collapse(tile - 1, leaving.slot, gate);
        if (block_.has_tile(tile - 1 + kStages)) load(tile - 1 + kStages, leaving.slot);
        leaving.advance();
      }
    }
  }

 private:
  static constexpr int kCount = gpu::kFullVector<T>;

  HF_DEVICE void load(int tile, int stage) const {
    const Params<T>& params = block_.params;
    const int first = block_.token(tile, 2 * mover_);
    const int tokens = max(min(static_cast<int>(params.tokens) - first, 2), 0);
    const int width = static_cast<int>(params.width);
    const int bytes = block_.columns * static_cast<int>(sizeof(T));
    const T* source = params.x + std::int64_t{first} * (kStreams * width) + block_.first_column;
    ptx::Barrier& loaded = block_.shared.loaded[stage][mover_];
    __syncwarp();
    if (ptx::elect_one()) {
      loaded.arrive_expecting(tokens * kStreams * bytes);
      HF_UNROLL
      for (int row = 0; row < 2 * kStreams; ++row) {
        if (row / kStreams >= tokens) break;
        T* token = block_.shared.x[stage][2 * mover_ + row / kStreams];
        ptx::load_bytes(token + row % kStreams * kMaxGroupColumns, source + row * width, bytes,
                        loaded);
      }
    }
    __syncwarp();
  }

  HF_DEVICE void collapse(int tile, int stage, const float (&gate)[kStreams]) const {
    const int token = block_.token(tile, place_of(mover_));
    const int column = half_lane() * kCount;
    const int columns_left = block_.exists(token) ? block_.columns - column : 0;
    const T* x = block_.shared.x[stage][place_of(mover_)] + column;
    T* y = block_.params.y + token * block_.params.width + block_.first_column + column;
    HF_UNROLL
    for (int skip = 0; skip < kMaxGroupColumns; skip += kHalfWarp * kCount) {
      // Only the last round is worth a branch: a branch keeps the rounds from overlapping.
      if (skip + kHalfWarp * kCount == kMaxGroupColumns && skip >= block_.columns) break;
      const StreamVectors<kStreams, T, kCount> streams(x + skip, kMaxGroupColumns);
      gpu::store_if(skip < columns_left, y + skip, streams.collapse(gate));
    }
  }

  const Block<T>& block_;
  int mover_;
};

}  // namespace hyperfuse::mhc::sm90
