// A warp's rows of `out`, through shared memory and the copy engine. No warp waits for another.
#pragma once

#include "hstu/gpu/epilogue.cuh"
#include "hstu/sm90/shared_storage.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90 {

template <class T, int kSize, int kColumns>
HF_DEVICE void stage_out(const float (&sums)[kSize / 2], const Tile<kWarpRows, kColumns>& staged,
                         const Params& params, const Item& item, int warp_row) {
  const int position = item.tile.first + warp_row;
  const int row = item.tile.sequence.query_shift + position;
  const int rows_left = item.tile.sequence.length - position;
  if (!gpu::in_any_lane(rows_left > 0)) return;
  const RowScales scales(params.sweep.problem.scale, row + first_lane_row(),
                         rows_left - first_lane_row());
  HF_UNROLL
  for (int first = 0; first < kSize; first += kColumns) {
    ptx::wait_store_sources();
    __syncwarp();
    HF_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      std::uint32_t block[4];
      HF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* pair = &sums[(first + column) / 2 + 2 * i];
        block[i] = gpu::pack<T>(pair[0] * scales.values[i % 2], pair[1] * scales.values[i % 2]);
      }
      ptx::store_matrices(staged.block_address(0, column), block);
    }
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) staged.store(params.out, row, rows_left, item.head, first);
  }
}

}  // namespace hyperfuse::hstu::sm90
