// Takes a block's items from the schedule and loads their tiles. That is one thread's work. With a
// relative bias its whole warpgroup follows, as the Annotator.
#pragma once

#include "hstu/sm90/annotator.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
class Producer {
  static constexpr bool kOwnsKeys = owns_keys(C::kPass);
  // A single buffer that the products read is free late, and the streams must not wait for that.
  static constexpr bool kOwnComesLate = !C::kShape.own_in_registers && C::kShape.own_slots == 1;

 public:
  HF_DEVICE Producer(const Params& params, Shared<C>& shared, bool is_first_warp)
      : params_(params), shared_(shared), is_first_warp_(is_first_warp) {}

  HF_DEVICE void run() {
    if constexpr (C::kTakesNotes) {
      Annotator<C> annotator(params_.sweep.problem, shared_.relative.tables);
      for_tiles([&](const OwnTile& own, int head, StreamedTile tile, int& next_item) {
        annotator.fetch(own, tile.first);
        as_loader([&] { take_item_after(tile, next_item); });
        shared_.first_ring.await_free(tiles_);
        as_loader([&] {
          load_first(own, head, tile);
          shared_.relative.next_items[tiles_ % 2] = next_item;
        });
        annotator.share(shared_.notes(tiles_));
        ptx::named_wait(kAnnotatorBarrier, kWarpgroupThreads);
        next_item = shared_.relative.next_items[tiles_ % 2];
        annotator.write_stretches(shared_.notes(tiles_));
        shared_.first_ring.loaded(tiles_).arrive_for_warp();
        as_loader([&] { load_second(own, head, tile); });
      });
    } else if (is_first_warp_ && ptx::elect_one()) {
      for_tiles([&](const OwnTile& own, int head, StreamedTile tile, int& next_item) {
        take_item_after(tile, next_item);
        shared_.first_ring.await_free(tiles_);
        load_first(own, head, tile);
        load_second(own, head, tile);
      });
    }
  }

 private:
  template <class Body>
  HF_DEVICE void as_loader(Body body) const {
    if constexpr (C::kTakesNotes) {
      if (is_first_warp_ && ptx::elect_one()) body();
      __syncwarp();
    } else {
      body();
    }
  }

  template <class Body>
  HF_DEVICE void for_tiles(Body body) {
    const Schedule& schedule = params_.sweep.schedule;
    const int heads = params_.sweep.problem.heads;
    const int count = schedule.state->tiles * heads;
    for (int number = static_cast<int>(blockIdx.x); number < count; ++items_) {
      const OwnTile own = schedule.tiles[number / heads];
      const int head = number % heads;
      Walk<kOwnsKeys, kOwnRows, C::kStreamedRows> walk(params_.sweep.problem.masks, own);
      as_loader([&] {
        shared_.item(items_) = {own, head};
        if constexpr (!kOwnComesLate) load_own(own, head);
      });
      StreamedTile tile{};
      for (bool is_first = true; !tile.is_last; is_first = false, ++tiles_) {
        tile = walk.take();
        body(own, head, tile, number);
        if (kOwnComesLate && is_first) as_loader([&] { load_own(own, head); });
      }
    }
    as_loader([&] {
      shared_.own_ring.await_free(items_);
      shared_.item(items_).head = Item::kNoHead;
      for (int i = 0; i < C::kOwnOperands; ++i) shared_.own_ring.loaded(items_).arrive();
    });
  }

  // As late as its latency allows, so that the next item goes to the block that is free first.
  HF_DEVICE void take_item_after(StreamedTile tile, int& next_item) const {
    if (!tile.is_last) return;
    next_item = static_cast<int>(gridDim.x) + atomicAdd(&params_.sweep.schedule.state->items_taken, 1);
  }

  template <bool kOfKeys, class Rows>
  static HF_DEVICE void load(Rows& rows, const CUtensorMap& map, const Sequence& sequence, int first,
                             int head, ptx::Barrier& loaded) {
    const int row = (kOfKeys ? sequence.key_shift : sequence.query_shift) + first;
    rows.load(map, row, sequence.length - first, head, loaded);
  }

  HF_DEVICE void load_own(const OwnTile& own, int head) {
    shared_.own_ring.await_free(items_);
    HF_UNROLL
    for (int i = 0; i < C::kOwnOperands; ++i) {
      load<kOwnsKeys>(shared_.own_rows(items_)[i], params_.own[i], own.sequence, own.first, head,
                      shared_.own_ring.loaded(items_));
    }
  }

  HF_DEVICE void load_first(const OwnTile& own, int head, StreamedTile tile) {
    shared_.tile(tiles_) = tile;
    load<!kOwnsKeys>(shared_.first(tiles_), params_.streamed[0], own.sequence, tile.first, head,
                     shared_.first_ring.loaded(tiles_));
  }

  HF_DEVICE void load_second(const OwnTile& own, int head, StreamedTile tile) {
    shared_.second_ring.await_free(tiles_);
    load<!kOwnsKeys>(shared_.second(tiles_), params_.streamed[1], own.sequence, tile.first, head,
                     shared_.second_ring.loaded(tiles_));
  }

  const Params& params_;
  Shared<C>& shared_;
  bool is_first_warp_;
  unsigned items_ = 0;  // Loaded so far.
  unsigned tiles_ = 0;
};

}  // namespace hyperfuse::hstu::sm90
