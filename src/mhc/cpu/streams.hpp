// What mHC's vectorised operators share. They all work on a token a slice of columns at a time.
#pragma once

#include <algorithm>

#include "core/dtype.hpp"
#include "mhc/params.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::mhc::cpu {

using simd::Machine;
using simd::Tile;

// In fp32, a few rows of a slice fit L1.
inline constexpr int kSlice = 1024;
inline constexpr int kSlicePitch = simd::pitch_for(kSlice);

struct Columns {
  std::int64_t first;
  int count;
};

// Sums are taken slice by slice, so this depends on the width alone.
struct Slices {
  std::int64_t width;
  int size = kSlice;

  std::int64_t count() const { return ceil_div(width, size); }

  Columns operator[](std::int64_t i) const {
    return {i * size, static_cast<int>(std::min<std::int64_t>(width - i * size, size))};
  }
};

// [tokens, count, width]
template <class Byte>
struct BasicArray {
  Byte* data;
  DType dtype;
  std::int64_t count, width;

  Byte* at(std::int64_t token, std::int64_t row, std::int64_t column) const {
    return data + ((token * count + row) * width + column) * size_of(dtype);
  }

  simd::BasicRows<Byte> rows(std::int64_t token, Columns columns) const {
    return {at(token, 0, columns.first), at(token, 1, columns.first), width * size_of(dtype), count,
            dtype};
  }

  simd::Block block(std::int64_t token, Columns columns, std::int64_t tokens = 1) const {
    return {at(token, 0, columns.first), dtype, static_cast<int>(tokens * count), columns.count,
            width};
  }
};

inline BasicArray<const std::byte> array_of(In array, DType dtype, std::int64_t count,
                                            std::int64_t width) {
  return {array.as<std::byte>(), dtype, count, width};
}

inline BasicArray<std::byte> array_of(Out array, DType dtype, std::int64_t count,
                                      std::int64_t width) {
  return {array.as<std::byte>(), dtype, count, width};
}

auto streams_of(const Extent& extent, auto array) {
  return array_of(array, extent.dtype, extent.streams, extent.width);
}

auto row_of(const Extent& extent, auto array) {
  return array_of(array, extent.dtype, 1, extent.width);
}

inline simd::Sources sources_of(Tile tile, int rows) {
  return array_of(In{tile.data}, DType::float32, rows, tile.pitch).rows(0, {});
}

inline simd::Targets targets_of(Tile tile, int rows) {
  return array_of(Out{tile.data}, DType::float32, rows, tile.pitch).rows(0, {});
}

// Calls body(token, slice number) for all of them, on the threads. A token has `rows` rows.
void for_each_slice(const Machine& machine, std::int64_t tokens, Slices slices, std::int64_t rows,
                    auto body) {
  const std::int64_t count = slices.count();
  for_each_share(machine.threads, tokens * count, rows * slices[0].count, [&](Interval items) {
    for (std::int64_t item = items.begin; item < items.end; ++item)
      body(item / count, item % count);
  });
}

inline simd::Block norm_weight_of(const Step& step, Columns columns) {
  const DType dtype = step.norm_weight_is_narrow ? step.dtype : DType::float32;
  return array_of(step.norm_weight, dtype, 1, step.width).block(0, columns);
}

}  // namespace hyperfuse::mhc::cpu
