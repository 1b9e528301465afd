// A warpgroup's two kinds of GEMM on shared-memory tiles. The caller fences, commits and waits.
#pragma once

#include "gpu/sm90/tile.cuh"

namespace hyperfuse::gpu::sm90 {

// products = (64 of m_rows, from `first_row`) n_rows^T
template <class T, int kBlockM, int kBlockN, int kHeadDim>
HF_DEVICE void issue_qk_gemm(float (&products)[kBlockN / 2], const Tile<kBlockM, kHeadDim>& m_rows,
                             int first_row, const Tile<kBlockN, kHeadDim>& n_rows) {
  std::uint64_t desc_a = m_rows.descriptor(first_row);
  ptx::fence_operand(desc_a);  // Hoisting each step's descriptor would cost registers.
  HF_UNROLL
  for (int column = 0; column < kHeadDim; column += kMmaK) {
    ptx::wgmma<T, false>(products, Tile<kBlockM, kHeadDim>::at_column(desc_a, column),
                         Tile<kBlockN, kHeadDim>::at_column(n_rows.descriptor(), column),
                         column > 0);
  }
}

// sums += factors rows
template <class T, int kBlockN, int kHeadDim>
HF_DEVICE void issue_pv_gemm(float (&sums)[kHeadDim / 2],
                             const std::uint32_t (&factors)[kBlockN / kMmaK][4],
                             const Tile<kBlockN, kHeadDim>& rows) {
  HF_UNROLL
  for (int step = 0; step < kBlockN / kMmaK; ++step) {
    ptx::wgmma<T, true>(sums, factors[step],
                        Tile<kBlockN, kHeadDim>::at_row(rows.descriptor(), step * kMmaK), true);
  }
}

}  // namespace hyperfuse::gpu::sm90
