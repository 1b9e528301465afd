// The one thread that takes a block's items from the schedule and loads their tiles.
#pragma once

#include "hstu/sm90/block.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
class Producer {
  static constexpr bool kOwnsKeys = owns_keys(C::kPass);
  // A single buffer that the products read is free late, and the streams must not wait for that.
  static constexpr bool kOwnComesLate = !C::kShape.own_in_registers && C::kShape.own_slots == 1;

 public:
  HF_DEVICE Producer(const Params& params, Shared<C>& shared) : params_(params), shared_(shared) {}

  HF_DEVICE void run() {
    const Schedule& schedule = params_.sweep.schedule;
    const int heads = params_.sweep.problem.heads;
    const int count = schedule.state->tiles * heads;
    for (int number = static_cast<int>(blockIdx.x); number < count;) {
      Item& item = shared_.item(items_);
      const OwnTile own = schedule.tiles[number / heads];
      const int head = number % heads;
      Walk<kOwnsKeys, kOwnRows, C::kStreamedRows> walk(params_.sweep.problem.masks, own);
      item = {own, head};
      if constexpr (!kOwnComesLate) load_own(item);
      const int shift = kOwnsKeys ? own.sequence.query_shift : own.sequence.key_shift;
      StreamedTile tile{};
      for (bool is_first = true; !tile.is_last; is_first = false) {
        tile = walk.take();
        // As late as its latency allows, so that the next item goes to the block that is free
        // first.
        if (tile.is_last) {
          number = static_cast<int>(gridDim.x) + atomicAdd(&schedule.state->items_taken, 1);
        }
        load_streamed(tile, shift + tile.first, own.sequence.length - tile.first, head);
        if (kOwnComesLate && is_first) load_own(item);
      }
    }
    shared_.own_ring.await_free(items_);
    shared_.item(items_).head = Item::kNoHead;
    for (int i = 0; i < C::kOwnOperands; ++i) shared_.own_ring.loaded(items_).arrive();
  }

 private:
  HF_DEVICE void load_own(const Item& item) {
    const Sequence& sequence = item.tile.sequence;
    const int row = (kOwnsKeys ? sequence.key_shift : sequence.query_shift) + item.tile.first;
    const int rows_left = sequence.length - item.tile.first;
    const int head = item.head;
    shared_.own_ring.await_free(items_);
    HF_UNROLL
    for (int i = 0; i < C::kOwnOperands; ++i) {
      shared_.own_rows(items_)[i].load(params_.own[i], row, rows_left, head,
                                       shared_.own_ring.loaded(items_));
    }
    ++items_;
  }

  HF_DEVICE void load_streamed(StreamedTile tile, int row, int rows_left, int head) {
    shared_.first_ring.await_free(tiles_);
    shared_.tile(tiles_) = tile;
    shared_.first(tiles_).load(params_.streamed[0], row, rows_left, head,
                               shared_.first_ring.loaded(tiles_));
    shared_.second_ring.await_free(tiles_);
    shared_.second(tiles_).load(params_.streamed[1], row, rows_left, head,
                                shared_.second_ring.loaded(tiles_));
    ++tiles_;
  }

  const Params& params_;
  Shared<C>& shared_;
  unsigned items_ = 0;  // Loaded so far.
  unsigned tiles_ = 0;
};

}  // namespace hyperfuse::hstu::sm90
