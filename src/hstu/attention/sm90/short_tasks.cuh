// A task of attention_short.cu: one warp computes 16 rows of a result.
#pragma once

#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/gpu/relative_bias_bwd.cuh"
#include "hstu/attention/sm90/short_storage.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90::short_kernel {

// sums[8 index and on] += a b
template <class T, int kCount>
HF_DEVICE void mma(float (&sums)[kCount], int index, const std::uint32_t (&a)[4], std::uint32_t b0,
                   std::uint32_t b1) {
  auto& sum = *reinterpret_cast<float (*)[4]>(&sums[4 * index]);
  if constexpr (std::is_same_v<T, gpu::bf16>) return ptx::mma_bf16(sum, a, b0, b1);
  ptx::mma_fp16(sum, a, b0, b1);
}

// sums += factors rows, with `factors` in the accumulator layout
template <class T, int kHeadDim>
HF_DEVICE void gemm_pv(float (&sums)[kHeadDim / 2], const float (&factors)[kElements], float scale,
                       const Tile<kWarpRows, kHeadDim>& rows) {
  std::uint32_t a[4];
  HF_UNROLL
  for (int i = 0; i < 4; ++i)
    a[i] = gpu::pack<T>(scale * factors[2 * i], scale * factors[2 * i + 1]);
  HF_UNROLL
  for (int column = 0; column < kHeadDim; column += kMmaK) {
    std::uint32_t b[4];
    ptx::ldmatrix_transposed(b, rows.block_address(0, column));
    mma<T>(sums, column / 8, a, b[0], b[1]);
    mma<T>(sums, column / 8 + 1, a, b[2], b[3]);
  }
}

// BlockRange in three registers: a short sequence has a bit for each N tile, which one lane finds.
class VisibleTiles {
 public:
  HF_DEVICE VisibleTiles(const AttentionParams& problem, const Sequence& sequence, int first,
                         bool is_kv) {
    const auto tile_at = [&](int position) {
      return Range{position, min(position + kWarpRows, sequence.length)};
    };
    const Visibility visibility = problem.visibility(sequence);
    const Range rows = tile_at(first);
    const Range columns = tile_at(gpu::lane_index() * kWarpRows);
    const bool is_causal = visibility.is_causal_past_context(rows) && visibility.context() == 0;
    bool is_visible = is_kv ? columns.begin >= first && columns.size() > 0 : columns.begin <= first;
    bool is_masked = columns.begin == first;
    // Every task starts with this, so the usual mask is quick.
    if (!is_causal) [[unlikely]] {
      const Range unmasked =
          is_kv ? visibility.queries_that_see_all(rows) : visibility.keys_seen_by_all(rows);
      const RangeSet visible =
          is_kv ? visibility.queries_that_see(rows) : visibility.keys_seen_by(rows);
      is_visible = visible.next(columns.begin) < columns.end;
      is_masked = !unmasked.holds(columns);
    }
    left_ = gpu::ballot(is_visible);
    masked_ = gpu::ballot(is_masked);
    mask_mode_ = is_causal ? MaskMode::causal : MaskMode::general;
  }

  HF_DEVICE bool empty() const { return left_ == 0; }

  HF_DEVICE NTile next() {
    const unsigned bit = left_ & -left_;
    left_ -= bit;
    return {.first = (__ffs(static_cast<int>(bit)) - 1) * kWarpRows,
            .mask_mode = (masked_ & bit) != 0 ? mask_mode_ : MaskMode::none,
            .is_last = empty()};
  }

 private:
  unsigned left_, masked_;
  MaskMode mask_mode_;
};

// The mainloop of hstu/attention/gpu/mainloop.hpp, in one warp, for the 16 rows of M from `first`.
template <class C, Pass kPass>
HF_DEVICE void run_task(const GpuAttentionParams& problem, const SharedStorage<C>& shared,
                        const WorkTile& work, int first) {
  using T = typename C::T;
  constexpr bool kIsKvPass = is_kv_pass(kPass);
  constexpr int kM = kIsKvPass ? kK : kQ;
  constexpr int kN = kIsKvPass ? kQ : kK;
  constexpr int kGemms = has_ds_gemm(kPass) ? 2 : 1;  // For S, and for dP.
  constexpr int kSteps = C::kHeadDim / kMmaK;
  const int first_slot = work.first_slot;

  // Fragment i is for one step of one GEMM of one head, the step changing slowest.
  constexpr int kFragments = kSteps * C::kHeads * kGemms;
  const auto load_fragment = [&](std::uint32_t (&words)[4], const typename C::Slot& slot,
                                 int operand, int i) {
    const typename C::Rows& rows = slot[operand + i % kGemms][i / kGemms % C::kHeads];
    const int column = i / (C::kHeads * kGemms) * kMmaK;
    ptx::ldmatrix(words,
                  operand == kM ? rows.block_address(0, column) : rows.b_operand_address(column));
  };
  const typename C::Slot& m_rows = shared.slot(first_slot, first);
  std::uint32_t a[kFragments][4];
  HF_UNROLL
  for (int i = 0; i < kFragments; ++i) {
    if (C::keeps_m(i)) load_fragment(a[i], m_rows, kM, i);
  }

  const float alpha = problem.alpha.as<float>() * Silu<T>::kUnit;
  const float early_factor = has_ds_gemm(kPass) ? GradientFactors<T>(problem).early : 1;
  Accumulators<T, kPass, C::kHeadDim> sums[C::kHeads] = {};
  // NOLINTNEXTLINE(misc-const-correctness): one pass adds to it.
  TimeGradients<kElements> time_gradients;
  HF_NO_UNROLL
  for (VisibleTiles tiles(problem, work.sequence, first, kIsKvPass); !tiles.empty();) {
    const NTile tile = tiles.next();
    const typename C::Slot& n_rows = shared.slot(first_slot, tile.first);
    const FragmentCoord coord(first, tile.first);
    const Fragment fragment{work.sequence, 0, coord, C::kHasBias, tile.mask_mode};
    const GenericBias<kIsKvPass> bias(problem, fragment);
    float terms[kElements] = {};
    int buckets[kElements] = {};  // NOLINT(misc-const-correctness): written with a bias.
    if constexpr (C::kHasBias) {
      bias.add_generic_positions(terms);
      if (bias.generic_chunks() != 0) {
        FragmentTimes times = bias.times();
        times.edges = shared.edges;
        times.find_buckets(buckets, 0);
        HF_UNROLL
        for (int i = 0; i < kElements; ++i) terms[i] += shared.time_weights[buckets[i]];
      }
    }

    float products[C::kHeads][kGemms][kElements] = {};
    HF_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      if (!C::keeps_m(i)) load_fragment(a[i], m_rows, kM, i);
      std::uint32_t b[4];
      load_fragment(b, n_rows, kN, i);
      auto& product = products[i / kGemms % C::kHeads][i % kGemms];
      mma<T>(product, 0, a[i], b[0], b[1]);
      mma<T>(product, 1, a[i], b[2], b[3]);
    }
    if (tile.mask_mode != MaskMode::none) {
      const MaskBits mask = MaskBits::of<kIsKvPass, kWarpRows>(
          problem, {work.sequence, 0, coord, false, tile.mask_mode});
      HF_UNROLL
      for (int i = 0; i < C::kHeads * kElements; ++i) {
        if (mask[i % kElements]) continue;
        terms[i % kElements] = kMaskedScore;
        products[i / kElements][0][i % kElements] = 0;
      }
    }

    float ds_of_heads[kElements];
    HF_UNROLL
    for (int head = 0; head < C::kHeads; ++head) {
      float p[kElements];
      float ds[kElements];
      HF_UNROLL
      for (int i = 0; i < kElements; ++i) {
        const Silu<T> silu(fmaf(products[head][0][i], alpha, terms[i]),
                           products[head][kGemms - 1][i]);
        p[i] = silu.value;
        ds[i] = silu.ds;
        ds_of_heads[i] = head == 0 ? silu.ds : ds_of_heads[i] + silu.ds;
      }
      if constexpr (has_pv_gemm(kPass)) gemm_pv<T>(sums[head].pv, p, 1, n_rows[kN + 1][head]);
      if constexpr (has_ds_gemm(kPass))
        gemm_pv<T>(sums[head].dqk, ds, early_factor, n_rows[kN][head]);
    }
    if constexpr (C::kHasBias && kPass == Pass::grad_q) {
      if (problem.tables.time_sums)
        time_gradients.add_to_buckets(problem.tables, buckets, ds_of_heads);
      add_relative_gradients(problem, fragment, bias, 0, ds_of_heads, time_gradients);
    }
  }
  if constexpr (C::kHasBias && kPass == Pass::grad_q) time_gradients.finish(problem.tables);
  HF_UNROLL
  for (int head = 0; head < C::kHeads; ++head) {
    if (head > 0 && work.first_head + head >= problem.heads) break;
    sums[head].template store<false>(problem, {}, {work.sequence, first, MTile::kNoSplit},
                                     work.first_head + head, 0);
  }
}

// products = a b^T. Even and odd steps make two chains, which overlap.
template <class T, int kHeadDim>
HF_DEVICE void gemm_qk(float (&products)[kElements], const Tile<kWarpRows, kHeadDim>& a_rows,
                       const Tile<kWarpRows, kHeadDim>& b_rows) {
  float chains[2][kElements] = {};
  HF_UNROLL
  for (int step = 0; step < kHeadDim / kMmaK; ++step) {
    std::uint32_t a[4];
    std::uint32_t b[4];
    ptx::ldmatrix(a, a_rows.block_address(0, step * kMmaK));
    ptx::ldmatrix(b, b_rows.b_operand_address(step * kMmaK));
    mma<T>(chains[step % 2], 0, a, b[0], b[1]);
    mma<T>(chains[step % 2], 1, a, b[2], b[3]);
  }
  HF_UNROLL
  for (int i = 0; i < kElements; ++i) products[i] = chains[0][i] + chains[1][i];
}

// The backward of heads so wide that a task has registers for only one gradient. Three copies of
// this would not fit in the instruction cache, so the pass is not a template parameter.
template <class C>
HF_DEVICE void run_wide_task(const GpuAttentionParams& problem, const SharedStorage<C>& shared,
                             const WorkTile& work, Pass pass, int first) {
  using T = typename C::T;
  const bool is_kv = is_kv_pass(pass);
  const bool has_ds = has_ds_gemm(pass);
  const auto* m_rows = shared.slot(work.first_slot, first) + (is_kv ? kK : kQ);
  const float alpha = problem.alpha.as<float>() * Silu<T>::kUnit;
  const float early_factor = has_ds ? GradientFactors<T>(problem).early : 1;
  float sums[C::kHeadDim / 2] = {};
  HF_NO_UNROLL
  for (VisibleTiles tiles(problem, work.sequence, first, is_kv); !tiles.empty();) {
    const NTile tile = tiles.next();
    const auto* n_rows = shared.slot(work.first_slot, tile.first) + (is_kv ? kQ : kK);
    const Fragment fragment{work.sequence, 0, {first, tile.first}, false, tile.mask_mode};
    const MaskBits mask = is_kv ? MaskBits::of<true, kWarpRows>(problem, fragment)
                                : MaskBits::of<false, kWarpRows>(problem, fragment);
    float s[kElements];
    float dp[kElements] = {};
    gemm_qk<T>(s, m_rows[0][0], n_rows[0][0]);
    if (has_ds) gemm_qk<T>(dp, m_rows[1][0], n_rows[1][0]);
    HF_UNROLL
    for (int i = 0; i < kElements; ++i) {
      const Silu<T> silu(mask[i] ? s[i] * alpha : kMaskedScore, dp[i]);
      s[i] = has_ds ? silu.ds : silu.value;
    }
    gemm_pv<T>(sums, s, early_factor, n_rows[has_ds ? 0 : 1][0]);
  }
  const auto at =
      GradientRows::of<T>(problem, pass, work.sequence.k_row_offset + first, work.first_head);
  const GradientFactors<T> factors(problem);
  const float factor = has_ds ? factors.late : factors.scale;
  const LaneRows<T> rows{at.grad.template at<T>(first_lane_row()), 8 * at.grad.stride,
                         work.sequence.length - first - first_lane_row(), at.width};
  store_rows(sums, {factor, factor}, rows, at.grad);
}

// Under a causal mask a work tile's tasks come longest first.
template <class C>
HF_DEVICE void run_numbered_task(const GpuAttentionParams& problem, const SharedStorage<C>& shared,
                                 const WorkTile& work, int slots, int task) {
  const int rank = task / C::kSlotTasks;
  if constexpr (!C::kIsBackward) {
    run_task<C, Pass::out>(problem, shared, work, (slots - 1 - rank) * kWarpRows);
  } else if constexpr (!C::kFusesDkDv) {
    const Pass of_keys = task % 3 == 0 ? Pass::grad_k : Pass::grad_v;
    run_wide_task<C>(problem, shared, work, task % 3 == 1 ? Pass::grad_q : of_keys,
                     (task % 3 == 1 ? slots - 1 - rank : rank) * kWarpRows);
  } else if (task % 2 == 0) {
    run_task<C, Pass::grad_kv>(problem, shared, work, rank * kWarpRows);
  } else {
    run_task<C, Pass::grad_q>(problem, shared, work, (slots - 1 - rank) * kWarpRows);
  }
}

}  // namespace hyperfuse::hstu::sm90::short_kernel
