// A warp's share of the mainloop: its rows of M against each N tile, a step of columns at a time.
#pragma once

#include "gpu/sm80/tile.cuh"
#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/gpu/scores.cuh"
#include "hstu/attention/sm80/relative_bias.cuh"
#include "hstu/attention/sm80/shared_storage.cuh"

namespace hyperfuse::hstu::sm80 {

template <class C>
class WarpMainloop {
  using T = typename C::T;
  using MRows = typename C::MRows;
  using NRows = typename C::NRows;
  using Stage = typename SharedStorage<C>::Stage;
  using Operand = gpu::sm80::OperandA<T>;
  static constexpr Pass kPass = C::kPass;
  static constexpr TileShape kShape = C::kShape;
  static constexpr bool kIsKvPass = is_kv_pass(kPass);
  static constexpr int kMma = 16;  // Each side of what one ldmatrix reads.
  static constexpr int kRowTiles = kShape.warp_rows / kWarpRows;
  static constexpr int kStepN = kShape.step_n;
  using RowScores = Scores<T, kPass, kStepN>;
  using StepScores = RowScores[kRowTiles];

 public:
  // M's rows must have arrived.
  HF_DEVICE WarpMainloop(const GpuAttentionParams& problem, SharedStorage<C>& shared,
                         BiasMode bias_mode)
      : problem_(problem), shared_(shared), bias_mode_(bias_mode) {
    const std::uint32_t m_rows = m_address();
    HF_UNROLL
    for (int i = 0; i < kShape.m_in_registers * kRowTiles; ++i) {
      HF_UNROLL
      for (int column = 0; column < C::kHeadDim; column += kMma) {
        load_m(m_fragments_[i / kRowTiles][i % kRowTiles][column / kMma], m_rows, i / kRowTiles,
               i % kRowTiles, column);
      }
    }
  }

  // `head` is that of q.
  HF_DEVICE void add_tile(const Stage& stage, const NTile& tile, int head) {
    const Sequence& sequence = shared_.m_tile.sequence;
    const int first_row = shared_.m_tile.first + warp_row();
    if (first_row >= sequence.length) return;
    const auto fragment = [&](int row_tile, int column) {
      return Fragment{sequence,
                      head,
                      FragmentCoord(first_row + row_tile * kWarpRows, tile.first + column),
                      C::kHasBias && bias_mode_ == BiasMode::dense,
                      tile.mask_mode,
                      tile.has_key_ranges};
    };
    if constexpr (C::kHasBias) {
      for_visible_steps(tile, [&](int column) {
        add_step(stage, column, [&](RowScores& scores, int i) {
          activate_with_bias(scores, fragment(i, column));
        });
      });
    } else if (kHasUnmaskedPath && tile.mask_mode == MaskMode::none && !tile.has_key_ranges) {
      HF_NO_UNROLL
      for (int column = 0; column < kShape.block_n; column += kStepN)
        add_step(stage, column,
                 [&](RowScores& scores, int /*i*/) { activate(scores, MaskBits::all()); });
    } else {
      // The masks come first, while the scores' registers are free.
      MaskBits masks[kRowTiles];
      HF_UNROLL
      for (int i = 0; i < kRowTiles; ++i)
        masks[i] = MaskBits::of<kIsKvPass, kShape.block_n>(problem_, fragment(i, 0));
      for_visible_steps(tile, [&](int column) {
        add_step(stage, column,
                 [&](RowScores& scores, int i) { activate(scores, masks[i].from(column)); });
      });
    }
  }

  HF_DEVICE void store(const SplitKvPartials& splits, int head) {
    if constexpr (kAddsRelativeGradients) time_gradients_.finish(problem_.tables);
    HF_UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      const int row = warp_row() + i * kWarpRows;
      if (shared_.m_tile.first + row >= shared_.m_tile.sequence.length) return;
      sums_[i].store(problem_, splits, shared_.m_tile, head, row);
    }
  }

 private:
  // Beside the largest heads' products, a mask costs nothing.
  static constexpr bool kHasUnmaskedPath = C::kHeadDim < 256;
  static constexpr bool kAddsRelativeGradients = C::kHasBias && kPass == Pass::grad_q;

  // Leaves out the steps past the sequence's end, or on the far side of a causal diagonal.
  HF_DEVICE void for_visible_steps(const NTile& tile, auto body) const {
    Range columns{0, min(shared_.m_tile.sequence.length - tile.first, kShape.block_n)};
    if (tile.mask_mode == MaskMode::causal) {
      const int diagonal = shared_.m_tile.first + warp_row() - tile.first;
      columns = columns.within(kIsKvPass ? Range{diagonal / kStepN * kStepN, columns.end}
                                         : Range{0, diagonal + kShape.warp_rows});
    }
    if constexpr (kShape.block_n == kStepN) {
      if (columns.begin < columns.end) body(0);
    } else {
      HF_NO_UNROLL
      for (int column = columns.begin; column < columns.end; column += kStepN) body(column);
    }
  }

  // activation(scores, i) turns S into P and dP into dS, for the warp's tile of rows i.
  HF_DEVICE void add_step(const Stage& stage, int column, auto activation) {
    StepScores scores = {};
    gemm_qk(scores, stage, column);
    HF_UNROLL
    for (int i = 0; i < kRowTiles; ++i) activation(scores[i], i);
    HF_UNROLL
    for (int first = 0; first < kStepN; first += kMma) {
      if constexpr (has_pv_gemm(kPass)) gemm_pv<true>(scores, first, stage[1], column + first);
      if constexpr (has_ds_gemm(kPass)) gemm_pv<false>(scores, first, stage[0], column + first);
    }
  }

  HF_DEVICE void activate(RowScores& scores, MaskBits mask) const {
    const float alpha = problem_.alpha.as<float>() * Silu<T>::kUnit;
    HF_UNROLL
    for (int i = 0; i < RowScores::kCount; ++i) {
      const Silu<T> silu(mask[i] ? scores.s[i] * alpha : kMaskedScore,
                         has_ds_gemm(kPass) ? scores.dp[i] : 0);
      scores.s[i] = silu.value;
      if constexpr (has_ds_gemm(kPass)) scores.dp[i] = silu.ds;
    }
  }

  HF_DEVICE void activate_with_bias(RowScores& scores, const Fragment& fragment) {
    // Unlike a dense bias, the relative one needs no exact mask.
    const Fragment biased{fragment.sequence, fragment.head, fragment.coord,
                          bias_mode_ != BiasMode::none, fragment.mask_mode};
    const RowBias<kIsKvPass, kStepN> bias(problem_, biased);
    scores.activate(problem_, fragment, bias);
    if constexpr (kAddsRelativeGradients) {
      add_relative_gradients(problem_, biased, bias, scores.generic_chunks, scores.dp,
                             time_gradients_);
    }
  }

  HF_DEVICE void load_m(std::uint32_t (&words)[4], std::uint32_t address, int operand, int row_tile,
                        int column) const {
    ptx::ldmatrix(words,
                  address + m_distance(operand) + MRows::offset(row_tile * kWarpRows, column));
  }

  HF_DEVICE std::uint32_t m_address() const {
    return shared_.m_rows(0).block_address() + warp_row() / 8 * MRows::kRowBytes;
  }

  static HF_DEVICE int warp_row() {
    return static_cast<int>(gpu::unhoisted_thread_index() / gpu::kWarpSize) * kShape.warp_rows;
  }

  HF_DEVICE unsigned m_distance(int operand) const {
    return shared_.m_rows(operand).bytes - shared_.m_rows(0).bytes;
  }

  // S = Q K^T and dP = dO V^T, for N's rows from `first` on
  HF_DEVICE void gemm_qk(StepScores& scores, const Stage& stage, int first) const {
    const std::uint32_t m_rows = m_address();
    const std::uint32_t n_rows = stage[0].b_operand_address() + first / 8 * NRows::kRowBytes;
    HF_UNROLL
    for (int step = 0; step < C::kHeadDim / kMma * C::kMOperands; ++step) {
      const int operand = step % C::kMOperands;
      const int column = step / C::kMOperands * kMma;
      std::uint32_t a[kRowTiles][4];
      HF_UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        if (operand >= kShape.m_in_registers) {
          load_m(a[i], m_rows, operand, i, column);
        } else {
          HF_UNROLL
          for (int word = 0; word < 4; ++word)
            a[i][word] = m_fragments_[operand][i][column / kMma][word];
        }
      }
      HF_UNROLL
      for (int row = 0; row < kStepN; row += kMma) {
        std::uint32_t b[4];
        ptx::ldmatrix(b, n_rows + operand * sizeof(NRows) + NRows::offset(row, column));
        HF_UNROLL
        for (int i = 0; i < kRowTiles; ++i)
          multiply(operand == 0 ? scores[i].s : scores[i].dp, row, a[i], b);
      }
    }
  }

  // pv += P V or dqk += dS K, over 16 of the step's columns, which are the rows there of `rows`
  template <bool kOfP>
  HF_DEVICE void gemm_pv(const StepScores& scores, int first, const NRows& rows, int row) {
    const float factor = kOfP ? 1 : GradientFactors<T>(problem_).early;
    std::uint32_t a[kRowTiles][4];
    HF_UNROLL
    for (int i = 0; i < 4 * kRowTiles; ++i) {
      const float* pair = (kOfP ? scores[i / 4].s : scores[i / 4].dp) + first / 2 + i % 4 * 2;
      a[i / 4][i % 4] = gpu::pack<T>(factor * pair[0], factor * pair[1]);
    }
    const std::uint32_t address = rows.block_address() + row / 8 * NRows::kRowBytes;
    HF_UNROLL
    for (int column = 0; column < C::kHeadDim; column += kMma) {
      std::uint32_t b[4];
      ptx::ldmatrix_transposed(b, address + NRows::offset(0, column));
      HF_UNROLL
      for (int i = 0; i < kRowTiles; ++i)
        multiply(kOfP ? sums_[i].pv : sums_[i].dqk, column, a[i], b);
    }
  }

  // Adds to 16 columns of an accumulator.
  static HF_DEVICE void multiply(float* sums, int column, const std::uint32_t (&a)[4],
                                 const std::uint32_t (&b)[4]) {
    auto* halves = reinterpret_cast<float (*)[4]>(sums + column / 2);
    Operand(a).multiply_into(halves[0], b[0], b[1]);
    Operand(a).multiply_into(halves[1], b[2], b[3]);
  }

  const GpuAttentionParams& problem_;
  SharedStorage<C>& shared_;
  BiasMode bias_mode_;
  std::uint32_t m_fragments_[larger(kShape.m_in_registers, 1)][kRowTiles][C::kHeadDim / kMma][4];
  Accumulators<T, kPass, C::kHeadDim> sums_[kRowTiles] = {};
  TimeGradients<kStepN / 2> time_gradients_;
};

}  // namespace hyperfuse::hstu::sm80
