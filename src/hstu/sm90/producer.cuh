// Takes a block's items from the schedule and loads their tiles. That is one thread's work. With a
// relative bias its whole warpgroup follows, as the Annotator.
#pragma once

#include "hstu/sm90/bias_producer.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
class Producer {
  static constexpr bool kOwnsKeys = owns_keys(C::kPass);
  static constexpr unsigned kSlots = C::kShape.first_slots;
  // A single buffer that the products read is free late, and the streams must not wait for that.
  static constexpr bool kOwnComesLate = !C::kShape.own_in_registers && C::kShape.own_slots == 1;

 public:
  HF_DEVICE Producer(const Params& params, Shared<C>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  HF_DEVICE void run() {
    if constexpr (C::kTakesNotes) {
      Annotator<C> annotator(params_.sweep.problem, shared_.relative.tables);
      const auto begin_item = [&](const OwnTile& own) { annotator.begin_item(own); };
      for_tiles(begin_item, [&](StreamedTile tile, int& next_item) {
        annotator.fetch(tile.first);
        if (tile.is_last)
          alone(3, [&] { shared_.relative.next_items[items_ % 2] = take_items(1); });
        shared_.first_ring.await_free(tiles_);
        annotator.share(shared_.notes(tiles_));
        if (tiles_ >= kSlots) annotator.add_position_gradients(shared_.notes(tiles_));
        ptx::named_wait(kAnnotatorBarrier, kWarpgroupThreads);
        if (tile.is_last) next_item = shared_.relative.next_items[items_ % 2];
        alone(0, [&] { load_first(tile); });
        annotator.write_stretches(shared_.notes(tiles_), tile.first);
        shared_.first_ring.loaded(tiles_).arrive_for_warp();
        alone(1, [&] { load_second(tile); });
      });
      for (unsigned tile = max(tiles_, kSlots); C::kPass == Pass::grad_q && tile < tiles_ + kSlots;
           ++tile) {
        shared_.first_ring.await_free(tile);
        annotator.add_position_gradients(shared_.notes(tile));
      }
    } else if (warp_ == 0 && ptx::elect_one()) {
      for_tiles([](const OwnTile& /*own*/) {},
                [&](StreamedTile tile, int& next_item) {
                  if (tile.is_last) next_item = item_after(next_item);
                  shared_.first_ring.await_free(tiles_);
                  load_first(tile);
                  load_second(tile);
                });
    }
  }

 private:
  // Annotators share the single threads' jobs among their warps, so that none falls behind.
  template <class Body>
  HF_DEVICE void alone(int warp, Body body) const {
    if constexpr (C::kTakesNotes) {
      if (warp_ == warp && ptx::elect_one()) body();
      __syncwarp();
    } else {
      body();
    }
  }

  HF_DEVICE void for_tiles(auto on_item, auto on_tile) {
    const Schedule& schedule = params_.sweep.schedule;
    const int heads = params_.sweep.problem.heads;
    for (int number = if_listed(static_cast<int>(blockIdx.x)); number != kNowhere; ++items_) {
      const OwnTile own = schedule.tiles[number / heads];
      on_item(own);
      Walk<kOwnsKeys, kOwnRows, C::kStreamedRows> walk(params_.sweep.problem.masks, own);
      alone(2, [&] {
        shared_.item(items_) = {own, number % heads};
        if constexpr (!kOwnComesLate) load_own();
      });
      StreamedTile tile{};
      for (bool is_first = true; !tile.is_last; is_first = false, ++tiles_) {
        tile = walk.take();
        on_tile(tile, number);
        if (kOwnComesLate && is_first) alone(2, [&] { load_own(); });
      }
    }
    alone(2, [&] {
      shared_.own_ring.await_free(items_);
      shared_.item(items_).head = Item::kNoHead;
      for (int i = 0; i < C::kOwnOperands; ++i) shared_.own_ring.loaded(items_).arrive();
    });
  }

  // As late as its latency allows, so that the next item goes to the block that is free first.
  HF_DEVICE int take_items(int count) const {
    const int taken = atomicAdd(&params_.sweep.schedule.state->items_taken, count);
    return if_listed(static_cast<int>(gridDim.x) + taken);
  }

  // A short item is over sooner than that latency, so while there are plenty they are taken in
  // runs.
  HF_DEVICE int item_after(int item) {
    constexpr int kRun = 4;
    if (left_in_run_ > 0) {
      --left_in_run_;
      return if_listed(item + 1);
    }
    const bool takes_run = shared_.item(items_).tile.sequence.length <= 2 * kOwnRows &&
                           if_listed(item + 2 * kRun * static_cast<int>(gridDim.x)) != kNowhere;
    left_in_run_ = takes_run ? kRun - 1 : 0;
    return take_items(1 + left_in_run_);
  }

  HF_DEVICE int if_listed(int item) const {
    const Sweep& sweep = params_.sweep;
    return item < sweep.schedule.state->tiles * sweep.problem.heads ? item : kNowhere;
  }

  // The item comes from shared memory, since annotators have no registers to keep it in.
  template <bool kOfKeys, class Rows>
  HF_DEVICE void load(Rows& rows, const CUtensorMap& map, int first, ptx::Barrier& loaded) {
    const Item& item = shared_.item(items_);
    const Sequence& sequence = item.tile.sequence;
    const int row = (kOfKeys ? sequence.key_shift : sequence.query_shift) + first;
    rows.load(map, row, sequence.length - first, item.head, loaded);
  }

  HF_DEVICE void load_own() {
    shared_.own_ring.await_free(items_);
    HF_UNROLL
    for (int i = 0; i < C::kOwnOperands; ++i) {
      load<kOwnsKeys>(shared_.own_rows(items_)[i], params_.own[i], shared_.item(items_).tile.first,
                      shared_.own_ring.loaded(items_));
    }
  }

  HF_DEVICE void load_first(StreamedTile tile) {
    shared_.tile(tiles_) = tile;
    load<!kOwnsKeys>(shared_.first(tiles_), params_.streamed[0], tile.first,
                     shared_.first_ring.loaded(tiles_));
  }

  HF_DEVICE void load_second(StreamedTile tile) {
    shared_.second_ring.await_free(tiles_);
    load<!kOwnsKeys>(shared_.second(tiles_), params_.streamed[1], tile.first,
                     shared_.second_ring.loaded(tiles_));
  }

  const Params& params_;
  Shared<C>& shared_;
  int warp_;            // In the warpgroup.
  unsigned items_ = 0;  // Loaded so far.
  unsigned tiles_ = 0;
  int left_in_run_ = 0;
};

}  // namespace hyperfuse::hstu::sm90
