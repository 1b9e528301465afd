// Kernels that stream along rows.
#pragma once

#include "simd/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {

template <class T>
void widen_rows(const Block& source, Tile target) {
  const int columns = source.columns;
  for (int row = 0; row < source.rows; ++row) {
    const T* from = static_cast<const T*>(source.data) + row * source.row_stride;
    float* to = target[row];
    for_each_pair(columns, [&](std::int64_t column, auto access) {
      Floats first;
      Floats second;
      access.read(from + column, first, second);
      store(to + column, first, second);
    });
    for (int column = round_up(columns, kPair); column % kPadding != 0; column += kPair)
      store(to + column, Floats{}, Floats{});
  }
}

// For a source whose columns are contiguous.
template <class T>
void widen_columns(const Block& block, Tile target) {
  const Block source = block;  // Copied, so that it is not reloaded after each store.
  for (int column = 0; column < round_up(source.columns, kPadding); column += kLanes) {
    for_each_pair(source.rows, [&](std::int64_t row, auto access) {
      Floats squares[2][kLanes];
      HF_EACH
      for (int i = 0; i < kLanes; ++i) {
        squares[0][i] = squares[1][i] = Floats{};
        if (column + i >= source.columns) continue;
        const T* from = static_cast<const T*>(source.data) + (column + i) * source.column_stride;
        access.read(from + row, squares[0][i], squares[1][i]);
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

inline void narrow(Tile source, int rows, int columns, float factor, void* target, DType dtype,
                   std::int64_t stride) {
  with_type(dtype, [=]<class T>() {
    for (int row = 0; row < rows; ++row) {
      const float* from = source[row];
      T* to = static_cast<T*>(target) + row * stride;
      for_each_pair(columns, [=](std::int64_t column, auto access) {
        access.write(to + column, factor * load(from + column),
                     factor * load(from + column + kLanes));
      });
    }
  });
}

template <class From, class To, class Access, int kTargets>
void combine_group(const Combination& job, std::int64_t first_target) {
  // The hardware's prefetcher starts afresh on every page, and a row is only a page or two.
  constexpr int kAhead = 512 / sizeof(From);
  To* targets[kTargets];
  for (int j = 0; j < kTargets; ++j)
    targets[j] = reinterpret_cast<To*>(job.targets[first_target + j]);
  // Copied field by field: a wide load of what the caller has just stored would miss store
  // forwarding.
  const auto* first_source = reinterpret_cast<const From*>(job.sources.first);
  const std::byte* second_source = job.sources.second;
  const std::int64_t stride = job.sources.stride;
  const std::int64_t sources = job.sources.count;
  const std::int64_t source_step = job.source_step;
  const std::int64_t target_step = job.target_step;
  const float* first_weights = job.weights + first_target * target_step;
  for_each_pair<Access>(job.width, [&](std::int64_t column, auto access) {
    Floats sums[kTargets][2] = {};
    const From* from = first_source;
    for (std::int64_t s = 0; s < sources;
         from = reinterpret_cast<const From*>(second_source + s++ * stride)) {
      const float* weights = first_weights + s * source_step;
      Floats first;
      Floats second;
      access.read(from + column, first, second);
      __builtin_prefetch(from + column + kAhead, 0, 2);
      HF_EACH
      for (int j = 0; j < kTargets; ++j) {
        const Floats weight = splat(weights[j * target_step]);
        sums[j][0] = multiply_add(weight, first, sums[j][0]);
        sums[j][1] = multiply_add(weight, second, sums[j][1]);
      }
    }
    HF_EACH
    for (int j = 0; j < kTargets; ++j) access.write(targets[j] + column, sums[j][0], sums[j][1]);
  });
}

template <class From, class To, class Access = Whole>
void combine_as(const Combination& job) {
  constexpr int kMostTargets = 5;
  for (std::int64_t j = 0; j < job.targets.count; j += kMostTargets) {
    with_count<kMostTargets>(job.targets.count - j, [&]<int kCount>() {
      combine_group<From, To, Access, kCount>(job, j);
    });
  }
}

inline bool has_nan_weight(const Combination& job) {
  const std::int64_t last =
      (job.sources.count - 1) * job.source_step + (job.targets.count - 1) * job.target_step;
  unsigned found = 0;
  for (std::int64_t i = 0; i <= last; ++i) found |= std::isnan(job.weights[i]) ? 1U : 0U;
  return found != 0;
}

inline void combine(const Combination& job) {
  if (job.sources.dtype == DType::bfloat16 && job.targets.dtype == DType::bfloat16 &&
      !has_nan_weight(job)) {
    return combine_as<BFloat16, BFloat16, Alternate>(job);
  }
  with_type(job.sources.dtype, [&]<class From>() {
    with_type(job.targets.dtype, [&]<class To>() {
      if constexpr (std::is_same_v<From, To> || sizeof(From) != sizeof(To))
        combine_as<From, To>(job);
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
