// A warp's sums, from its accumulators to global memory.
#pragma once

#include "hstu/sweep/scores.cuh"

namespace hyperfuse::hstu {

// Lane t of each four gives word w to lane w, and takes its word t.
HF_DEVICE void transpose_in_fours(std::uint32_t (&words)[4]) {
  HF_UNROLL
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = (gpu::lane_index() & distance) != 0;
    HF_UNROLL
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      const int high = low + distance;
      const std::uint32_t taken =
          __shfl_xor_sync(gpu::kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? taken : words[low];
      words[high] = upper ? words[high] : taken;
    }
  }
}

// `row` is the lane's row `half`. Every lane calls this, whether its row exists or not.
template <class T, int kCount>
HF_DEVICE void store_row(const float (&sums)[kCount], int half, float factor, T* row, bool exists,
                         int width) {
  constexpr int kRun = sizeof(T) == 4 ? 2 : 8;  // The neighbouring columns that a lane stores.
  const int lane_column = gpu::lane_index() % 4 * kRun;
  const int columns_left = exists ? width - lane_column : 0;
  row += lane_column;
  gpu::Vector<T, kRun> runs[kCount / (2 * kRun)];
  HF_UNROLL
  for (int run = 0; run < kCount / (2 * kRun); ++run) {
    float values[kRun];
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = factor * sums[run * 2 * kRun + i / 2 * 4 + 2 * half + i % 2];
    }
    runs[run] = gpu::Vector<T, kRun>::rounded(values);
    if constexpr (sizeof(T) == 2) transpose_in_fours(runs[run].words);
  }
  if (width % kRun == 0) {
    HF_UNROLL
    for (int run = 0; run < kCount / (2 * kRun); ++run) {
      gpu::store_if(4 * kRun * run < columns_left, row + 4 * kRun * run, runs[run]);
    }
    return;
  }
  HF_UNROLL
  for (int i = 0; i < kCount / 2; ++i) {
    const int column = i / kRun * 4 * kRun + i % kRun;
    if (column < columns_left) row[column] = runs[i / kRun].element(i % kRun);
  }
}

// kSize is the padded head size.
template <class T, Pass kPass, int kSize>
struct Sums {
  float weighted[has_weighted(kPass) ? kSize / 2 : 1];
  float gradient[has_gradient(kPass) ? kSize / 2 : 1];

  // `first` is the position of the warp's first row.
  HF_DEVICE void store(const Sweep& sweep, const OwnTile& tile, int head, int first) const {
    if (first >= tile.sequence.length) return;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int position = first + first_lane_row() + 8 * half;
      if constexpr (kPass != Pass::out) {
        store_gradients(sweep, tile.sequence, head, position, half);
      } else {
        store_out(sweep, tile, head, position, half);
      }
    }
  }

 private:
  HF_DEVICE void store_out(const Sweep& sweep, const OwnTile& tile, int head, int position,
                           int half) const {
    const Attention& problem = sweep.problem;
    const bool exists = position < tile.sequence.length;
    const int row = tile.sequence.query_shift + min(position, tile.sequence.length - 1);
    const auto scale = problem.scale.at<float>(row);
    if (tile.slice == OwnTile::kAllSlices) {
      T* target = problem.row_of<T>(sweep.weighted, problem.v_size, row, head);
      return store_row(weighted, half, scale, target, exists, problem.v_size);
    }
    const SliceSums& slices = sweep.slice_sums;
    float* part = slices.at(tile.sequence, tile.slice, head, problem.heads);
    __builtin_assume(slices.width % 8 == 0);
    store_row(weighted, half, scale, part + (position - tile.first) * slices.width, exists,
              slices.width);
  }

  HF_DEVICE void store_gradients(const Sweep& sweep, const Sequence& sequence, int head,
                                 int position, int half) const {
    const Attention& problem = sweep.problem;
    const GradientFactors<T> factors(problem);
    const int row = (owns_keys(kPass) ? sequence.key_shift : sequence.query_shift) + position;
    const auto store = [&](const auto& sums, float factor, Out result, int width) {
      store_row(sums, half, factor, problem.row_of<T>(result, width, row, head),
                position < sequence.length, width);
    };
    if constexpr (has_weighted(kPass)) store(weighted, factors.scale, sweep.weighted, problem.v_size);
    if constexpr (has_gradient(kPass)) store(gradient, factors.late, sweep.gradient, problem.qk_size);
  }
};

}  // namespace hyperfuse::hstu
