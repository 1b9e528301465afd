// The accumulator layout of ptx/mma.cuh. A warp has 16 rows, and each lane two of them and two of
// every eight columns.
#pragma once

#include "gpu/launch.cuh"

namespace hyperfuse::gpu {

inline constexpr int kWarpRows = 16;

// Element i is number `index_in_row(i)` in the lane's row `half_of(i)`.
HF_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
HF_DEVICE constexpr int index_in_row(int i) { return i / 4 * 2 + i % 2; }

// Element i is 8 half_of(i) rows and `column_of(i)` columns from the lane's first.
HF_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
HF_DEVICE int first_lane_row() { return lane_index() / 4; }
HF_DEVICE int first_lane_column() { return lane_index() % 4 * 2; }

// Rounded, the accumulator is the A operand of the next GEMM. Element i is then in word
// `a_word_of(i)` of the step `step_of(i)` along its K axis.
HF_DEVICE constexpr int step_of(int i) { return i / 8; }
HF_DEVICE constexpr int a_word_of(int i) { return i / 2 % 4; }

}  // namespace hyperfuse::gpu
