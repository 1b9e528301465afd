// Kernels that stream along rows.
#pragma once

#include "simd/target/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {

template <class T>
void widen_rows(const Block source, const Tile target) {
  for (int row = 0; row < source.rows; ++row) {
    const T* from = static_cast<const T*>(source.data) + row * source.row_stride;
    float* to = target[row];
    for_each_pair(source.columns, [&](std::int64_t column, auto access) {
      Floats first;
      Floats second;
      access.read(from + column, first, second);
      prefetch(from + column, source.ahead);
      if constexpr (kPair * sizeof(T) > 64) prefetch(from + column, source.ahead + kLanes);
      store(to + column, first, second);
    });
    const int written = round_up(source.columns, kPair);
    if (written % kPadding != 0) store(to + written, Floats{}, Floats{});
  }
}

// For a source whose columns are contiguous.
template <class T>
void widen_columns(const Block source, const Tile target) {
  for (int column = 0; column < round_up(source.columns, kPadding); column += kLanes) {
    for_each_pair(source.rows, [&](std::int64_t row, auto access) {
      Floats squares[2][kLanes];
      HF_EACH
      for (int i = 0; i < kLanes; ++i) {
        squares[0][i] = squares[1][i] = Floats{};
        if (column + i >= source.columns) continue;
        const T* from = static_cast<const T*>(source.data) + (column + i) * source.column_stride;
        access.read(from + row, squares[0][i], squares[1][i]);
        prefetch(from + row, source.ahead);
        if constexpr (kPair * sizeof(T) > 64) prefetch(from + row, source.ahead + kLanes);
      }
      for (auto& square : squares) {
        transpose(square);
        HF_EACH
        for (int i = 0; i < kLanes; ++i) {
          if (row + i < source.rows) store(target[row + i] + column, square[i]);
        }
        row += kLanes;
      }
    });
  }
}

inline void widen(const Block& source, Tile target) {
  with_type(source.dtype, [&]<class T>() {
    (source.column_stride == 1 ? widen_rows<T> : widen_columns<T>)(source, target);
  });
}

// By value, or every store might have changed it.
template <class From, class To, int kTargets>
void combine_group(const Combination job, std::int64_t first_target) {
  To* targets[kTargets];
  for (int j = 0; j < kTargets; ++j)
    targets[j] = reinterpret_cast<To*>(job.targets[first_target + j]);
  for_each_pair(job.width, [&](std::int64_t column, auto access) {
    Floats sums[kTargets][2] = {};
    const float* weights = job.weights + first_target * job.target_step;
    for (std::int64_t s = 0; s < job.sources.count; ++s, weights += job.source_step) {
      Floats first;
      Floats second;
      access.read(reinterpret_cast<const From*>(job.sources[s]) + column, first, second);
      HF_EACH
      for (int j = 0; j < kTargets; ++j) {
        const Floats weight = splat(weights[j * job.target_step]);
        sums[j][0] = multiply_add(weight, first, sums[j][0]);
        sums[j][1] = multiply_add(weight, second, sums[j][1]);
      }
    }
    HF_EACH
    for (int j = 0; j < kTargets; ++j) access.write(targets[j] + column, sums[j][0], sums[j][1]);
  });
}

inline void combine(const Combination& job) {
  constexpr int kMostTargets = 5;
  with_type(job.sources.dtype, [&]<class From>() {
    with_type(job.targets.dtype, [&]<class To>() {
      if constexpr (std::is_same_v<From, To> || sizeof(From) != sizeof(To)) {
        for (std::int64_t j = 0; j < job.targets.count; j += kMostTargets) {
          with_count<kMostTargets>(job.targets.count - j,
                                   [&]<int kCount>() { combine_group<From, To, kCount>(job, j); });
        }
      }
    });
  });
}

inline void add(Tile source, Tile target, int rows, int columns) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < round_up(columns, kPadding); column += kLanes) {
      store(target[row] + column, load(target[row] + column) + load(source[row] + column));
    }
  }
}

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
