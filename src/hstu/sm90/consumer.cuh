// A warpgroup that sweeps 64 of a block's own rows.
#pragma once

#include "hstu/gpu/epilogue.cuh"
#include "hstu/gpu/relative_bias_bwd.cuh"
#include "hstu/gpu/scores.cuh"
#include "hstu/sm90/epilogue_tma.cuh"
#include "hstu/sm90/shared_storage.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
class Consumer {
  using T = typename C::T;
  static constexpr Pass kPass = C::kPass;
  static constexpr TileShape kShape = C::kShape;
  // Otherwise ptxas 13.0 may give the own rows' registers to the rounded weights too.
  static_assert(kShape.overlaps || !kShape.own_in_registers);

 public:
  HF_DEVICE Consumer(const Params& params, Shared<C>& shared, int warp)
      : params_(params), sweep_(params.sweep), shared_(shared), warp_(warp) {
    if constexpr (has_gradient(kPass)) early_factor_ = GradientFactors<T>(sweep_.problem).early;
  }

  HF_DEVICE void run() {
    if (warpgroup() == 1) pass_turn();
    if constexpr (kShape.overlaps) {
      run_overlapped();
    } else {
      run_in_steps();
    }
    if constexpr (C::kStagesOut) ptx::wait_store_sources();
  }

 private:
  static constexpr int kProductSteps = C::kSize / kProductDepth;
  static constexpr int kSumSteps = C::kStreamedRows / kProductDepth;
  using Rounded = std::uint32_t[kSumSteps][4];

  static constexpr bool kAddsRelativeGradients =
      kPass == Pass::grad_q && C::kExtras != Extras::none;
  static_assert(!kAddsRelativeGradients || !kShape.overlaps);
  // The first slot is needed after the products, for the sums or for its notes.
  static constexpr bool kHoldsFirst = has_gradient(kPass) || C::kTakesNotes;
  // Warps with no rows of an item hurry on to the next, and the warpgroups alternate at having the
  // later rows. With notes there are no registers left for that.
  static constexpr bool kSkips = !kShape.takes_turns && !C::kTakesNotes;

  HF_DEVICE void run_in_steps() {
    for (; begin_item(); ++item_) {
      const OwnTile& own = shared_.item(item_).tile;
      if (kSkips && uniform(own.first + warpgroup_row() >= own.sequence.length)) [[unlikely]] {
        skip_item();
        continue;
      }
      // NOLINTNEXTLINE(misc-const-correctness): one pass adds to it.
      TimeGradients<C::kStreamedRows / 2> time_gradients;
      sums_ = {};
      HF_NO_UNROLL
      do {
        start_products();
        const Pairs pairs = where();
        const auto terms = terms_of(pairs);
        // Any later, this wait would cut the activation in two.
        if constexpr (!has_gradient(kPass)) shared_.second_ring.await_loaded(tile_);
        finish_products<0>(pairs, terms);
        round();
        start_sums(tile_, true);
        if constexpr (kAddsRelativeGradients) {
          add_relative_gradients(sweep_.problem, pairs, terms, pairs_.slow_chunks, pairs_.upstream,
                                 time_gradients);
        }
        finish_sums();
        release_summed(tile_++);
      } while (!streamed_.is_last);
      if constexpr (kAddsRelativeGradients) time_gradients.finish(sweep_.problem.tables);
      store_results(item_);
    }
  }

  HF_DEVICE void skip_item() {
    shared_.own_ring.release(item_);
    for (bool is_last = false; !is_last; ++tile_) {
      shared_.first_ring.await_loaded(tile_);
      is_last = uniform(shared_.tile(tile_).is_last);
      shared_.first_ring.release(tile_);
      shared_.second_ring.await_loaded(tile_);
      shared_.second_ring.release(tile_);
    }
  }

  // The stream of tiles runs on from item to item: while one tile is activated, the tensor cores
  // sum the one before, whichever item that belonged to.
  HF_DEVICE void run_overlapped() {
    if (!begin_item()) return;
    start_products();
    finish_products<0>(where(), terms_of(where()));

    // The loop turns between the activation and the wait for the sums that it overlaps. Within one
    // turn, ptxas would move that wait in front of the activation.
    bool is_summing = false;
    bool item_ended = false;
    HF_NO_UNROLL
    while (true) {
      finish_sums();
      if (is_summing) release_summed(tile_ - 1);
      round();
      if (item_ended) store_results(item_ - 1);
      const bool accumulate = is_summing && !item_ended;
      is_summing = true;

      item_ended = streamed_.is_last;
      if (item_ended) ++item_;
      if (item_ended && !begin_item()) {
        start_sums(tile_, accumulate);
        finish_sums();
        return store_results(item_ - 1);
      }
      ++tile_;
      start_products();
      start_sums(tile_ - 1, accumulate);
      finish_products<1>(where(), terms_of(where()));
    }
  }

  HF_DEVICE int warpgroup() const { return warp_ / 4; }
  // From the start of the own tile.
  HF_DEVICE int warp_row(unsigned item) const {
    return (warp_ ^ (kSkips ? item % 2 * 4 : 0)) * kWarpRows;
  }
  HF_DEVICE int warp_row() const { return warp_row(item_); }
  HF_DEVICE int warpgroup_row() const { return warp_row() / kWarpgroupRows * kWarpgroupRows; }

  HF_DEVICE Pairs where() const {
    const Item& item = shared_.item(item_);
    return {item.tile.sequence, item.head,
            LaneCorner(item.tile.first + warp_row(), streamed_.first), C::kExtras == Extras::dense,
            streamed_.edge};
  }

  HF_DEVICE auto terms_of(const Pairs& pairs) const {
    if constexpr (C::kTakesNotes) {
      return NotedTerms(sweep_.problem, shared_.notes(tile_), shared_.relative.tables, warp_row());
    } else {
      return SlowTerms<owns_keys(kPass)>(sweep_.problem, pairs);
    }
  }

  // Left alone, the warpgroups would want the tensor cores at the same time, and leave them idle at
  // the same time.
  HF_DEVICE void await_turn() const {
    if (kShape.takes_turns)
      ptx::named_wait(kFirstTurnBarrier + warpgroup(), kConsumers * kWarpgroupThreads);
  }

  HF_DEVICE void pass_turn() const {
    if (kShape.takes_turns)
      ptx::named_arrive(kFirstTurnBarrier + 1 - warpgroup(), kConsumers * kWarpgroupThreads);
  }

  // The compiler must know that a branch around wgmma is the same across the warp.
  static HF_DEVICE bool uniform(bool value) { return gpu::in_any_lane(value); }

  HF_DEVICE bool begin_item() {
    shared_.own_ring.await_loaded(item_);
    if (uniform(shared_.item(item_).head == Item::kNoHead)) return false;
    // fp16's longer activation leaves no register for it.
    if constexpr (kShape.overlaps && Silu<T>::kByTanh) {
      const OwnTile& own = shared_.item(item_).tile;
      has_rows_ = uniform(own.first + warp_row() < own.sequence.length);
    }
    if constexpr (kShape.own_in_registers) {
      HF_UNROLL
      for (int i = 0; i < C::kOwnOperands * kProductSteps; ++i) {
        const int step = i % kProductSteps;
        const typename C::Own& rows = shared_.own_rows(item_)[i / kProductSteps];
        ptx::load_matrices(own_[i / kProductSteps][step],
                           rows.block_address(warp_row(), step * kProductDepth));
      }
    }
    return true;
  }

  // product = own[kOperand] streamed^T
  template <int kOperand, int kCount>
  HF_DEVICE void multiply(float (&product)[kCount], const typename C::Streamed& rows) {
    const std::uint64_t streamed = rows.descriptor();
    std::uint64_t own = shared_.own_rows(item_)[kOperand].descriptor(warpgroup_row());
    // Or each step's descriptor would be hoisted out of the main loop, into registers of its own.
    if constexpr (!kShape.own_in_registers) ptx::pin(own);
    ptx::wgmma_fence();
    HF_UNROLL
    for (int step = 0; step < kProductSteps; ++step) {
      const int column = step * kProductDepth;
      const std::uint64_t b = C::Streamed::at_column(streamed, column);
      if constexpr (kShape.own_in_registers) {
        ptx::wgmma<T, false>(product, own_[kOperand][step], b, step > 0);
      } else {
        ptx::wgmma<T, false>(product, C::Own::at_column(own, column), b, step > 0);
      }
    }
  }

  HF_DEVICE void start_products() {
    shared_.first_ring.await_loaded(tile_);
    const StreamedTile tile = shared_.tile(tile_);
    await_turn();
    multiply<0>(pairs_.scores, shared_.first(tile_));
    if constexpr (has_gradient(kPass)) {
      shared_.second_ring.await_loaded(tile_);
      multiply<1>(pairs_.upstream, shared_.second(tile_));
    }
    ptx::wgmma_commit();
    pass_turn();
    // Not sooner: only their use shows that the registers have been loaded. A release right after
    // the loads can pass them, and let the copy engine overwrite what they are yet to read.
    if (kShape.own_in_registers && streamed_.is_last) shared_.own_ring.release(item_);
    streamed_ = {tile.first, tile.edge, uniform(tile.is_last)};
  }

  HF_DEVICE void pin_pairs() {
    ptx::pin(pairs_.scores);
    if constexpr (has_gradient(kPass)) ptx::pin(pairs_.upstream);
  }

  // Activates them too. kLater groups of wgmma have been started since.
  template <int kLater>
  HF_DEVICE void finish_products(const Pairs& pairs, const auto& terms) {
    ptx::wgmma_wait<kLater>();
    pin_pairs();
    if constexpr (!kHoldsFirst) shared_.first_ring.release(tile_);
    if constexpr (!has_weighted(kPass)) shared_.second_ring.release(tile_);
    if (!kShape.own_in_registers && streamed_.is_last) shared_.own_ring.release(item_);
    if (has_rows_) [[likely]]
      pairs_.activate(sweep_.problem, pairs, terms);
    pin_pairs();
  }

  // Two neighbouring accumulators, rounded, have the layout of an `a` operand.
  static HF_DEVICE void round(Rounded& rounded, float (&values)[C::kStreamedRows / 2],
                              float factor) {
    ptx::pin(values);
    HF_UNROLL
    for (int i = 0; i < 4 * kSumSteps; ++i) {
      rounded[i / 4][i % 4] = gpu::pack<T>(factor * values[2 * i], factor * values[2 * i + 1]);
    }
    ptx::pin(rounded);
  }

  HF_DEVICE void round() {
    if constexpr (has_weighted(kPass)) round(weights_, pairs_.scores, 1);
    if constexpr (has_gradient(kPass)) round(score_gradients_, pairs_.upstream, early_factor_);
  }

  // sums (+)= factors rows
  static HF_DEVICE void add_rows(float (&sums)[C::kSize / 2], const Rounded& factors,
                                 const typename C::Streamed& rows, bool accumulate) {
    const std::uint64_t streamed = rows.descriptor();
    HF_UNROLL
    for (int step = 0; step < kSumSteps; ++step) {
      ptx::wgmma<T, true>(sums, factors[step], C::Streamed::at_row(streamed, step * kProductDepth),
                          accumulate || step > 0);
    }
  }

  HF_DEVICE void start_sums(unsigned tile, bool accumulate) {
    if constexpr (!has_gradient(kPass) && kShape.overlaps) shared_.second_ring.await_loaded(tile);
    ptx::wgmma_fence();
    if constexpr (has_weighted(kPass)) {
      add_rows(sums_.weighted, weights_, shared_.second(tile), accumulate);
    }
    if constexpr (has_gradient(kPass)) {
      add_rows(sums_.gradient, score_gradients_, shared_.first(tile), accumulate);
    }
    ptx::wgmma_commit();
  }

  HF_DEVICE void finish_sums() {
    ptx::wgmma_wait<0>();
    if constexpr (has_weighted(kPass)) ptx::pin(sums_.weighted);
    if constexpr (has_gradient(kPass)) ptx::pin(sums_.gradient);
  }

  HF_DEVICE void release_summed(unsigned tile) {
    if constexpr (kHoldsFirst) shared_.first_ring.release(tile);
    if constexpr (has_weighted(kPass)) shared_.second_ring.release(tile);
  }

  HF_DEVICE void store_results(unsigned number) const {
    const Item item = shared_.item(number);
    if constexpr (C::kStagesOut) {
      if (params_.has_out_map && item.tile.slice == OwnTile::kAllSlices) [[likely]] {
        return stage_out<T, C::kSize>(sums_.weighted, shared_.staged[warp_], params_, item,
                                      warp_row(number));
      }
    }
    sums_.store(sweep_, item.tile, item.head, warp_row(number));
  }

  const Params& params_;
  const Sweep& sweep_;
  Shared<C>& shared_;
  int warp_;
  float early_factor_ = 1;
  unsigned item_ = 0;  // The numbers of those that `pairs_` is for.
  unsigned tile_ = 0;
  bool has_rows_ = true;  // If not, nothing is stored of what it sums.
  StreamedTile streamed_{.first = 0, .edge = Edge::none, .is_last = true};
  std::uint32_t own_[C::kOwnOperands][kProductSteps][4];
  Scores<T, kPass, C::kStreamedRows> pairs_;
  Rounded weights_, score_gradients_;
  Sums<T, kPass, C::kSize> sums_;
};

}  // namespace hyperfuse::hstu::sm90
