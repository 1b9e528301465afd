// The epilogue through shared memory and a TMA store. Each warp stores its own rows of `out`.
#pragma once

#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/sm90/shared_storage.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90 {

template <class T, int kHeadDim, int kColumns>
HF_DEVICE void store_out_by_tma(const float (&sums)[kHeadDim / 2],
                                const Tile<kWarpRows, kColumns>& staged, const Params& params,
                                const WorkTile& work_tile, int warp_row) {
  const int position = work_tile.m_tile.first + warp_row;
  const int row = work_tile.m_tile.sequence.q_row_offset + position;
  const int rows_left = work_tile.m_tile.sequence.length - position;
  if (!gpu::warp_any(rows_left > 0)) return;
  const RowScales scales(params.mainloop.problem.scale, row + first_lane_row(),
                         rows_left - first_lane_row());
  HF_UNROLL
  for (int first = 0; first < kHeadDim; first += kColumns) {
    ptx::tma_store_wait();
    __syncwarp();
    HF_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      std::uint32_t block[4];
      HF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* pair = &sums[(first + column) / 2 + 2 * i];
        block[i] = gpu::pack<T>(pair[0] * scales.values[i % 2], pair[1] * scales.values[i % 2]);
      }
      ptx::stmatrix(staged.block_address(0, column), block);
    }
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) staged.store(params.tma_out, row, rows_left, work_tile.head, first);
  }
}

}  // namespace hyperfuse::hstu::sm90
