// A consumer warpgroup: the mainloop and epilogue for 64 rows of the M tile.
#pragma once

#include "hstu/attention/gpu/scores.cuh"
#include "hstu/attention/sm90/bias_tile_bwd.cuh"
#include "hstu/attention/sm90/epilogue_tma.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C, Pass kPass>
class Consumer {
  using T = typename C::T;
  static constexpr TileShape kShape = C::kShape;
  // Without the overlap, ptxas 13.0 may allocate the same registers to Q and to P.
  static_assert(kShape.intra_wg_overlap || !kShape.q_in_registers);

 public:
  HF_DEVICE Consumer(const Params& params, SharedStorage<C>& shared, int warp)
      : params_(params), mainloop_(params.mainloop), shared_(shared), warp_(warp) {
    if constexpr (has_ds_gemm(kPass)) early_factor_ = GradientFactors<T>(mainloop_.problem).early;
  }

  HF_DEVICE void run() {
    if (warpgroup() == 1) pingpong_arrive();
    if constexpr (kShape.intra_wg_overlap) {
      run_overlapped();
    } else {
      run_serial();
    }
    if constexpr (C::kUsesTmaStore) ptx::tma_store_wait();
  }

 private:
  static constexpr int kQkSteps = C::kHeadDim / kMmaK;
  static constexpr int kPvSteps = C::kBlockN / kMmaK;
  using Rounded = std::uint32_t[kPvSteps][4];

  static constexpr bool kAddsRelativeGradients =
      kPass == Pass::grad_q && C::kBiasMode != BiasMode::none;
  static_assert(!kAddsRelativeGradients || !kShape.intra_wg_overlap);
  // The K stage is still needed after the QK GEMM, by the dS GEMM or for its BiasTile.
  static constexpr bool kHoldsK = has_ds_gemm(kPass) || C::kHasBiasTile;
  // A warpgroup with no rows in a work tile skips it, and the two alternate at taking the later
  // rows. With a BiasTile there are no registers for that.
  static constexpr bool kSkipsEmptyRows = !kShape.pingpong && !C::kHasBiasTile && !C::kSharesRows;

  HF_DEVICE void run_serial() {
    for (; begin_work_tile(); ++work_index_) {
      const MTile& m_tile = shared_.work_tile(work_index_).m_tile;
      if (kSkipsEmptyRows && uniform(m_tile.first + warpgroup_row() >= m_tile.sequence.length))
          [[unlikely]] {
        skip_work_tile();
        continue;
      }
      // NOLINTNEXTLINE(misc-const-correctness): one pass adds to it.
      TimeGradients<C::kBlockN / 2> time_gradients;
      accumulators_ = {};
      HF_NO_UNROLL
      do {
        issue_qk_gemm();
        const Fragment fragment = current_fragment();
        const auto bias = bias_of(fragment);
        // Placed any later, this wait would split the activation's instruction schedule.
        if constexpr (!has_ds_gemm(kPass)) shared_.pipeline_v.consumer_wait(n_index_);
        wait_qk_gemm_and_activate<0>(fragment, bias);
        round();
        issue_pv_gemm(n_index_, true);
        if constexpr (kAddsRelativeGradients) {
          add_relative_gradients(mainloop_.problem, fragment, bias, scores_.generic_chunks,
                                 scores_.dp, time_gradients);
        }
        wait_pv_gemm();
        release_after_pv(n_index_++);
      } while (!n_tile_.is_last);
      if constexpr (kAddsRelativeGradients) time_gradients.finish(mainloop_.problem.tables);
      epilogue(work_index_);
    }
  }

  HF_DEVICE void skip_work_tile() {
    shared_.pipeline_q.consumer_release(work_index_);
    for (bool is_last = false; !is_last; ++n_index_) {
      shared_.pipeline_k.consumer_wait(n_index_);
      is_last = uniform(shared_.n_tile(n_index_).is_last);
      shared_.pipeline_k.consumer_release(n_index_);
      shared_.pipeline_v.consumer_wait(n_index_);
      shared_.pipeline_v.consumer_release(n_index_);
    }
  }

  // Intra-warpgroup overlap: the activation of tile n runs during the PV GEMM of tile n - 1. The
  // pipeline does not drain between work tiles.
  HF_DEVICE void run_overlapped() {
    if (!begin_work_tile()) return;
    issue_qk_gemm();
    wait_qk_gemm_and_activate<0>(current_fragment(), bias_of(current_fragment()));

    // The loop's back edge lies between the activation and the wait for the PV GEMM. Within one
    // iteration, ptxas would hoist that wait above the activation.
    bool pv_in_flight = false;
    bool work_tile_ended = false;
    HF_NO_UNROLL
    while (true) {
      wait_pv_gemm();
      if (pv_in_flight) release_after_pv(n_index_ - 1);
      round();
      if (work_tile_ended) epilogue(work_index_ - 1);
      const bool accumulate = pv_in_flight && !work_tile_ended;
      pv_in_flight = true;

      work_tile_ended = n_tile_.is_last;
      if (work_tile_ended) ++work_index_;
      if (work_tile_ended && !begin_work_tile()) {
        issue_pv_gemm(n_index_, accumulate);
        wait_pv_gemm();
        return epilogue(work_index_ - 1);
      }
      ++n_index_;
      issue_qk_gemm();
      issue_pv_gemm(n_index_ - 1, accumulate);
      wait_qk_gemm_and_activate<1>(current_fragment(), bias_of(current_fragment()));
    }
  }

  HF_DEVICE int warpgroup() const { return warp_ / 4; }
  // The warp's first row within the M tile.
  HF_DEVICE int warp_row(unsigned work_tile) const {
    if constexpr (C::kSharesRows) return warp_ % 4 * kWarpRows;
    return (warp_ ^ (kSkipsEmptyRows ? work_tile % 2 * 4 : 0)) * kWarpRows;
  }
  HF_DEVICE int warp_row() const { return warp_row(work_index_); }
  HF_DEVICE int warpgroup_row() const { return warp_row() / kWarpgroupRows * kWarpgroupRows; }

  HF_DEVICE Fragment current_fragment() const {
    const WorkTile& work_tile = shared_.work_tile(work_index_);
    return {work_tile.m_tile.sequence,
            is_kv_pass(kPass) ? n_head_of<true>(mainloop_.problem, work_tile.head, n_tile_.sharer)
                              : work_tile.head,
            FragmentCoord(work_tile.m_tile.first + warp_row(), n_tile_.first),
            C::kBiasMode == BiasMode::dense,
            n_tile_.mask_mode,
            n_tile_.has_key_ranges};
  }

  HF_DEVICE auto bias_of(const Fragment& fragment) const {
    if constexpr (C::kHasBiasTile) {
      return TiledBias(mainloop_.problem, shared_.bias_tile(n_index_), shared_.relative.tables,
                       warp_row());
    } else {
      return GenericBias<is_kv_pass(kPass)>(mainloop_.problem, fragment);
    }
  }

  // Ping-pong: the warpgroups take turns to issue GEMMs, so that one's activation overlaps the
  // other's GEMMs.
  HF_DEVICE void pingpong_wait() const {
    if (kShape.pingpong)
      ptx::named_barrier_sync(kPingpongBarrier + warpgroup(), kConsumers * kWarpgroupThreads);
  }

  HF_DEVICE void pingpong_arrive() const {
    if (kShape.pingpong)
      ptx::named_barrier_arrive(kPingpongBarrier + 1 - warpgroup(), kConsumers * kWarpgroupThreads);
  }

  // A branch around wgmma must be warp-uniform, and the compiler must know it.
  static HF_DEVICE bool uniform(bool value) { return gpu::warp_any(value); }

  HF_DEVICE bool begin_work_tile() {
    shared_.pipeline_q.consumer_wait(work_index_);
    if (uniform(shared_.work_tile(work_index_).head == WorkTile::kNoHead)) return false;
    // fp16's longer activation leaves no register for `has_rows_`.
    if constexpr (kShape.intra_wg_overlap && Silu<T>::kByTanh) {
      const MTile& m_tile = shared_.work_tile(work_index_).m_tile;
      has_rows_ = uniform(m_tile.first + warp_row() < m_tile.sequence.length);
    }
    if constexpr (kShape.q_in_registers) {
      HF_UNROLL
      for (int i = 0; i < C::kMOperands * kQkSteps; ++i) {
        const int step = i % kQkSteps;
        const typename C::QTile& rows = shared_.q(work_index_)[i / kQkSteps];
        ptx::ldmatrix(q_fragments_[i / kQkSteps][step],
                      rows.block_address(warp_row(), step * kMmaK));
      }
    }
    return true;
  }

  // product = Q K^T for operand 0, and dO V^T for operand 1
  template <int kOperand, int kCount>
  HF_DEVICE void gemm_qk(float (&product)[kCount], const typename C::KvTile& rows) {
    const std::uint64_t desc_b = rows.descriptor();
    std::uint64_t desc_a = shared_.q(work_index_)[kOperand].descriptor(warpgroup_row());
    // Stops the compiler from hoisting each step's descriptor out of the mainloop, which costs
    // registers.
    if constexpr (!kShape.q_in_registers) ptx::fence_operand(desc_a);
    ptx::wgmma_fence();
    HF_UNROLL
    for (int step = 0; step < kQkSteps; ++step) {
      const int column = step * kMmaK;
      const std::uint64_t b = C::KvTile::at_column(desc_b, column);
      if constexpr (kShape.q_in_registers) {
        ptx::wgmma<T, false>(product, q_fragments_[kOperand][step], b, step > 0);
      } else {
        ptx::wgmma<T, false>(product, C::QTile::at_column(desc_a, column), b, step > 0);
      }
    }
  }

  HF_DEVICE void issue_qk_gemm() {
    shared_.pipeline_k.consumer_wait(n_index_);
    const NTile tile = shared_.n_tile(n_index_);
    pingpong_wait();
    gemm_qk<0>(scores_.s, shared_.k(n_index_));
    if constexpr (has_ds_gemm(kPass)) {
      shared_.pipeline_v.consumer_wait(n_index_);
      gemm_qk<1>(scores_.dp, shared_.v(n_index_));
    }
    ptx::wgmma_commit();
    pingpong_arrive();
    // Q is released only after a wgmma has used its registers. An arrival right after ldmatrix can
    // overtake the loads, and let TMA overwrite data that they have yet to read.
    if (kShape.q_in_registers && n_tile_.is_last) shared_.pipeline_q.consumer_release(work_index_);
    n_tile_ = tile;
    n_tile_.is_last = uniform(tile.is_last);
  }

  HF_DEVICE void fence_scores() {
    ptx::fence_operand(scores_.s);
    if constexpr (has_ds_gemm(kPass)) ptx::fence_operand(scores_.dp);
  }

  // kLater is the number of wgmma groups committed after the QK GEMM.
  template <int kLater>
  HF_DEVICE void wait_qk_gemm_and_activate(const Fragment& fragment, const auto& bias) {
    ptx::wgmma_wait<kLater>();
    fence_scores();
    if constexpr (!kHoldsK) shared_.pipeline_k.consumer_release(n_index_);
    if constexpr (!has_pv_gemm(kPass)) shared_.pipeline_v.consumer_release(n_index_);
    if (!kShape.q_in_registers && n_tile_.is_last) shared_.pipeline_q.consumer_release(work_index_);
    if (has_rows_) [[likely]]
      scores_.activate(mainloop_.problem, fragment, bias);
    fence_scores();
  }

  // Two neighbouring accumulators, rounded, have the layout of an A operand.
  static HF_DEVICE void round(Rounded& rounded, float (&values)[C::kBlockN / 2], float factor) {
    ptx::fence_operand(values);
    HF_UNROLL
    for (int i = 0; i < 4 * kPvSteps; ++i) {
      rounded[i / 4][i % 4] = gpu::pack<T>(factor * values[2 * i], factor * values[2 * i + 1]);
    }
    ptx::fence_operand(rounded);
  }

  HF_DEVICE void round() {
    if constexpr (has_pv_gemm(kPass)) round(p_, scores_.s, 1);
    if constexpr (has_ds_gemm(kPass)) round(ds_, scores_.dp, early_factor_);
  }

  // sums (+)= factors rows. Unlike gpu/sm90/gemm.cuh, it makes the descriptor only once.
  static HF_DEVICE void gemm_pv(float (&sums)[C::kHeadDim / 2], const Rounded& factors,
                                const typename C::KvTile& rows, bool accumulate) {
    const std::uint64_t desc_b = rows.descriptor();
    HF_UNROLL
    for (int step = 0; step < kPvSteps; ++step) {
      ptx::wgmma<T, true>(sums, factors[step], C::KvTile::at_row(desc_b, step * kMmaK),
                          accumulate || step > 0);
    }
  }

  HF_DEVICE void issue_pv_gemm(unsigned tile, bool accumulate) {
    if constexpr (!has_ds_gemm(kPass) && kShape.intra_wg_overlap)
      shared_.pipeline_v.consumer_wait(tile);
    ptx::wgmma_fence();
    if constexpr (has_pv_gemm(kPass)) {
      gemm_pv(accumulators_.pv, p_, shared_.v(tile), accumulate);
    }
    if constexpr (has_ds_gemm(kPass)) {
      gemm_pv(accumulators_.dqk, ds_, shared_.k(tile), accumulate);
    }
    ptx::wgmma_commit();
  }

  HF_DEVICE void wait_pv_gemm() {
    ptx::wgmma_wait<0>();
    if constexpr (has_pv_gemm(kPass)) ptx::fence_operand(accumulators_.pv);
    if constexpr (has_ds_gemm(kPass)) ptx::fence_operand(accumulators_.dqk);
  }

  HF_DEVICE void release_after_pv(unsigned tile) {
    if constexpr (kHoldsK) shared_.pipeline_k.consumer_release(tile);
    if constexpr (has_pv_gemm(kPass)) shared_.pipeline_v.consumer_release(tile);
  }

  HF_DEVICE void epilogue(unsigned number) const {
    const WorkTile work_tile = shared_.work_tile(number);
    if constexpr (C::kUsesTmaStore) {
      if (params_.has_out_map && work_tile.m_tile.split == MTile::kNoSplit) [[likely]] {
        return store_out_by_tma<T, C::kHeadDim>(accumulators_.pv, shared_.out[warp_], params_,
                                                work_tile, warp_row(number));
      }
    }
    accumulators_.store(mainloop_.problem, mainloop_.split_kv, work_tile.m_tile, work_tile.head,
                        warp_row(number));
  }

  const Params& params_;
  const MainloopParams& mainloop_;
  SharedStorage<C>& shared_;
  int warp_;
  float early_factor_ = 1;
  unsigned work_index_ = 0;  // Pipeline counts of the tile in `scores_`.
  unsigned n_index_ = 0;
  bool has_rows_ = true;  // If false, the activation is skipped: nothing is stored.
  NTile n_tile_{.first = 0, .mask_mode = MaskMode::none, .is_last = true};
  std::uint32_t q_fragments_[C::kMOperands][kQkSteps][4];
  Scores<T, kPass, C::kBlockN> scores_;
  Rounded p_, ds_;
  Accumulators<T, kPass, C::kHeadDim> accumulators_;
};

}  // namespace hyperfuse::hstu::sm90
