// The producer takes work tiles from the scheduler and issues their TMA loads, in one thread. With
// a relative bias its whole warpgroup also runs the BiasProducer.
#pragma once

#include "hstu/attention/sm90/bias_producer.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
class Producer {
  static constexpr bool kIsKvPass = is_kv_pass(C::kPass);
  static constexpr unsigned kStages = C::kShape.k_stages;
  // A single Q stage that wgmma reads is released late, so the first K and V loads go before it.
  static constexpr bool kLoadsQLate = !C::kShape.q_in_registers && C::kShape.q_stages == 1;

 public:
  HF_DEVICE Producer(const Params& params, SharedStorage<C>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  HF_DEVICE void run() {
    if constexpr (C::kHasBiasTile) {
      BiasProducer<C> bias_producer(params_.mainloop.problem, shared_.relative.tables);
      const auto begin_work_tile = [&](const MTile& m_tile) {
        bias_producer.begin_work_tile(m_tile);
      };
      for_tiles(begin_work_tile, [&](NTile tile, int& next_work) {
        bias_producer.fetch(tile.first);
        if (tile.is_last)
          in_one_thread(3,
                        [&] { shared_.relative.next_works[work_count_ % 2] = take_work_tiles(1); });
        shared_.pipeline_k.producer_acquire(n_count_);
        bias_producer.store_inputs(shared_.bias_tile(n_count_));
        if (n_count_ >= kStages) bias_producer.add_position_gradients(shared_.bias_tile(n_count_));
        ptx::named_barrier_sync(kBiasProducerBarrier, kWarpgroupThreads);
        if (tile.is_last) next_work = if_scheduled(shared_.relative.next_works[work_count_ % 2]);
        in_one_thread(0, [&] { load_k(tile); });
        bias_producer.write_segments(shared_.bias_tile(n_count_), tile.first);
        shared_.pipeline_k.full_barrier(n_count_).arrive_for_warp();
        in_one_thread(1, [&] { load_v(tile); });
      });
      for (unsigned tile = max(n_count_, kStages);
           C::kPass == Pass::grad_q && tile < n_count_ + kStages; ++tile) {
        shared_.pipeline_k.producer_acquire(tile);
        bias_producer.add_position_gradients(shared_.bias_tile(tile));
      }
    } else if (warp_ == 0 && ptx::elect_one()) {
      for_tiles([](const MTile& /*m_tile*/) {},
                [&](NTile tile, int& next_work) {
                  if (tile.is_last) next_work = next_work_tile(next_work);
                  shared_.pipeline_k.producer_acquire(n_count_);
                  load_k(tile);
                  load_v(tile);
                });
    }
  }

 private:
  // Work tiles of several heads have no key ranges.
  HF_DEVICE const BlockMask* block_mask(int work_tile) const {
    if constexpr (C::kHeads > 1) return nullptr;
    return params_.mainloop.schedule.block_mask(params_.head_groups.quotient(work_tile));
  }

  // Runs `body` in one thread. With a BiasProducer, such jobs are spread over its four warps.
  template <class Body>
  HF_DEVICE void in_one_thread(int warp, Body body) const {
    if constexpr (C::kHasBiasTile) {
      if (warp_ == warp && ptx::elect_one()) body();
      __syncwarp();
    } else {
      body();
    }
  }

  HF_DEVICE void for_tiles(auto on_item, auto on_tile) {
    const Schedule& schedule = params_.mainloop.schedule;
    const AttentionParams& problem = params_.mainloop.problem;
    const FastDivmod& heads = params_.head_groups;
    for (int number = if_scheduled(static_cast<int>(blockIdx.x)); number != kNoPosition;
         ++work_count_) {
      const MTile m_tile = schedule.tiles[heads.quotient(number)];
      on_item(m_tile);
      in_one_thread(2, [&] { shared_.work_tile(work_count_) = {m_tile, heads.remainder(number)}; });
      BlockRange<kIsKvPass, C::kBlockM, C::kBlockN> block_range(
          problem.masks, m_tile, block_mask(number),
          C::kHeads > 1 ? 1 : problem.heads_per_kv_head.divisor());
      if constexpr (!kLoadsQLate) in_one_thread(2, [&] { load_q(); });
      NTile tile{};
      for (bool is_first = true; !tile.is_last; is_first = false, ++n_count_) {
        tile = block_range.next(block_mask(number));
        on_tile(tile, number);
        if (kLoadsQLate && is_first) in_one_thread(2, [&] { load_q(); });
      }
    }
    in_one_thread(2, [&] {
      shared_.pipeline_q.producer_acquire(work_count_);
      shared_.work_tile(work_count_).head = WorkTile::kNoHead;
      for (int i = 0; i < C::kMOperands; ++i) shared_.pipeline_q.full_barrier(work_count_).arrive();
    });
  }

  // Called as late as the atomic's latency allows, so that the first block to be free gets the
  // work.
  HF_DEVICE int take_work_tiles(int count) const {
    const int taken = atomicAdd(&params_.mainloop.schedule.state->work_tiles_taken, count);
    return static_cast<int>(gridDim.x) + taken;
  }

  // A short work tile takes less time than the atomic, so while many remain they are taken kRun at
  // a time.
  HF_DEVICE int next_work_tile(int work_tile) {
    constexpr int kRun = 4;
    if (left_in_run_ > 0) {
      --left_in_run_;
      return if_scheduled(work_tile + 1);
    }
    const bool takes_run =
        shared_.work_tile(work_count_).m_tile.sequence.length <= 2 * kBlockM &&
        if_scheduled(work_tile + 2 * kRun * static_cast<int>(gridDim.x)) != kNoPosition;
    left_in_run_ = takes_run ? kRun - 1 : 0;
    return if_scheduled(take_work_tiles(1 + left_in_run_));
  }

  HF_DEVICE int if_scheduled(int work_tile) const {
    const int tiles = params_.mainloop.schedule.state->tiles;
    return work_tile < tiles * params_.head_groups.divisor() ? work_tile : kNoPosition;
  }

  // Reads the work tile from shared memory: the BiasProducer has no registers to keep it in.
  template <bool kOfKeys, class Rows>
  HF_DEVICE void load(Rows& rows, const CUtensorMap& map, int first, int head,
                      ptx::Barrier& loaded) {
    const Sequence& sequence = shared_.work_tile(work_count_).m_tile.sequence;
    const int row = (kOfKeys ? sequence.k_row_offset : sequence.q_row_offset) + first;
    rows.load(map, row, sequence.length - first, head, loaded);
  }

  HF_DEVICE int n_head(NTile tile) const {
    return n_head_of<kIsKvPass>(params_.mainloop.problem, shared_.work_tile(work_count_).head,
                                tile.sharer);
  }

  HF_DEVICE void load_q() {
    shared_.pipeline_q.producer_acquire(work_count_);
    HF_UNROLL
    for (int i = 0; i < C::kMOperands; ++i) {
      load<kIsKvPass>(
          shared_.q(work_count_)[i], params_.tma_m[i], shared_.work_tile(work_count_).m_tile.first,
          shared_.work_tile(work_count_).head, shared_.pipeline_q.full_barrier(work_count_));
    }
  }

  HF_DEVICE void load_k(NTile tile) {
    shared_.n_tile(n_count_) = tile;
    load<!kIsKvPass>(shared_.k(n_count_), params_.tma_n[0], tile.first, n_head(tile),
                     shared_.pipeline_k.full_barrier(n_count_));
  }

  HF_DEVICE void load_v(NTile tile) {
    shared_.pipeline_v.producer_acquire(n_count_);
    load<!kIsKvPass>(shared_.v(n_count_), params_.tma_n[1], tile.first, n_head(tile),
                     shared_.pipeline_v.full_barrier(n_count_));
  }

  const Params& params_;
  SharedStorage<C>& shared_;
  int warp_;                 // Within the warpgroup.
  unsigned work_count_ = 0;  // Pipeline counts: the tiles loaded so far.
  unsigned n_count_ = 0;
  int left_in_run_ = 0;
};

}  // namespace hyperfuse::hstu::sm90
