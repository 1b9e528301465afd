// What attention's kernels for Hopper add to the general tiles, GEMMs and pipeline.
#pragma once

#include "gpu/sm90/gemm.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "hstu/attention/gpu/mainloop.hpp"

namespace hyperfuse::hstu::sm90 {

using namespace gpu::sm90;

// One head of an M tile.
struct WorkTile {
  static constexpr int kNoHead = -1;  // Marks the end of the schedule.

  MTile m_tile;
  int head;
};

inline gpu::JaggedRows jagged_rows(const AttentionParams& problem, const Operands& side,
                                   int operand) {
  const HeadRows& rows = side.operands[operand];
  const int width = operand == 0 ? problem.qk_size : problem.v_size;
  return {rows.data, side.rows, side.heads, width, rows.row_stride, rows.head_stride};
}

}  // namespace hyperfuse::hstu::sm90
