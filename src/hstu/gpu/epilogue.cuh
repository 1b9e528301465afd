// A warp's sums, from its accumulators to global memory.
#pragma once

#include "hstu/gpu/fragment.cuh"
#include "hstu/gpu/silu.cuh"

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

// Where a lane's two rows go. The second is 8 rows after the first.
template <class T>
struct LaneRows {
  T* first;
  std::int64_t stride;
  int rows_left;  // From the first on.
  int width;
};

template <class T, int kCount>
HF_DEVICE void store_elements(const float (&sums)[kCount], const float (&factors)[2],
                              const LaneRows<T>& rows) {
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int column = first_lane_column() + column_of(i);
    if (8 * half_of(i) < rows.rows_left && column < rows.width) {
      rows.first[8 * half_of(i) * rows.stride + column] =
          static_cast<T>(factors[half_of(i)] * sums[i]);
    }
  }
}

// The neighbouring columns that a lane stores at once.
template <class T>
inline constexpr int kRun = sizeof(T) == 4 ? 2 : 8;

// For a width of whole runs. Every lane calls it, whether its rows exist or not.
template <class T, int kCount>
HF_DEVICE void store_runs(const float (&sums)[kCount], const float (&factors)[2],
                          const LaneRows<T>& rows) {
  const int lane_column = gpu::lane_index() % 4 * kRun<T>;
  HF_UNROLL
  for (int half = 0; half < 2; ++half) {
    T* row = rows.first + 8 * half * rows.stride + lane_column;
    const int columns_left = 8 * half < rows.rows_left ? rows.width - lane_column : 0;
    HF_UNROLL
    for (int column = 0; column < 2 * kCount; column += 4 * kRun<T>) {
      float values[kRun<T>];
      HF_UNROLL
      for (int i = 0; i < kRun<T>; ++i) {
        values[i] = factors[half] * sums[column / 2 + i / 2 * 4 + 2 * half + i % 2];
      }
      // NOLINTNEXTLINE(misc-const-correctness): 16-bit runs are transposed.
      auto run = gpu::Vector<T, kRun<T>>::rounded(values);
      if constexpr (sizeof(T) == 2) transpose_in_fours(run.words);
      gpu::store_if(column < columns_left, row + column, run);
    }
  }
}

// Of a lane's two rows of `out`.
struct RowScales {
  float values[2];  // NOLINT(modernize-use-default-member-init): they come from the arguments.

  HF_DEVICE RowScales(const Scale& scale, int row, int rows_left)
      : values{scale.at<float>(rows_left > 0 ? row : 0),
               scale.at<float>(rows_left > 8 ? row + 8 : 0)} {}
};

// kSize is the padded head size.
template <class T, Pass kPass, int kSize>
struct Sums {
  float weighted[has_weighted(kPass) ? kSize / 2 : 1];
  float gradient[has_gradient(kPass) ? kSize / 2 : 1];

  // The warp's rows start `warp_row` into the tile.
  HF_DEVICE void store(const Sweep& sweep, const OwnTile& tile, int head, int warp_row) const {
    const Attention& problem = sweep.problem;
    const Sequence& sequence = tile.sequence;
    const int position = tile.first + warp_row + first_lane_row();
    const int rows_left = sequence.length - position;
    const int row = (owns_keys(kPass) ? sequence.key_shift : sequence.query_shift) + position;
    const auto store = [&](const auto& sums, const float (&factors)[2], Out result, int width) {
      const LaneRows<T> rows{problem.row_of<T>(result, width, row, head),
                             std::int64_t{problem.heads} * width, rows_left, width};
      if (width % kRun<T> != 0) [[unlikely]]
        return store_elements(sums, factors, rows);
      store_runs(sums, factors, rows);
    };

    if constexpr (kPass == Pass::out) {
      const RowScales scales(problem.scale, row, rows_left);
      if (tile.slice != OwnTile::kAllSlices) [[unlikely]] {
        const SliceSums& slices = sweep.slice_sums;
        float* part = slices.at(sequence, tile.slice, head, problem.heads) +
                      (position - tile.first) * slices.width;
        return store_runs(weighted, scales.values,
                          LaneRows<float>{part, slices.width, rows_left, slices.width});
      }
      store(weighted, scales.values, sweep.weighted, problem.v_size);
    } else {
      const GradientFactors<T> factors(problem);
      if constexpr (has_weighted(kPass)) {
        store(weighted, {factors.scale, factors.scale}, sweep.weighted, problem.v_size);
      }
      if constexpr (has_gradient(kPass)) {
        store(gradient, {factors.late, factors.late}, sweep.gradient, problem.qk_size);
      }
    }
  }
};

}  // namespace hyperfuse::hstu
