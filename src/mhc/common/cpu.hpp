// Shared by mHC's vectorised operators, which all work on one tile of a token's columns at a time.
#pragma once

#include <algorithm>

#include "core/dtype.hpp"
#include "mhc/common/simd.hpp"

namespace hyperfuse::mhc::cpu {

using simd::Machine;
using simd::Tile;

// A few fp32 rows of a tile fit in L1.
inline constexpr int kTileColumns = 1024;
inline constexpr int kTilePitch = simd::pitch_for(kTileColumns);

struct Columns {
  std::int64_t first;
  int count;
};

// Sums are taken tile by tile, so the tiling depends on the width alone.
struct ColumnTiles {
  std::int64_t width;
  int size = kTileColumns;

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

inline BasicArray<const std::byte> array_of(InputPtr array, DType dtype, std::int64_t count,
                                            std::int64_t width) {
  return {array.as<std::byte>(), dtype, count, width};
}

inline BasicArray<std::byte> array_of(OutputPtr array, DType dtype, std::int64_t count,
                                      std::int64_t width) {
  return {array.as<std::byte>(), dtype, count, width};
}

auto streams_of(const ProblemShape& shape, auto array) {
  return array_of(array, shape.dtype, shape.streams, shape.width);
}

auto row_of(const ProblemShape& shape, auto array) {
  return array_of(array, shape.dtype, 1, shape.width);
}

inline simd::Sources sources_of(Tile tile, int rows) {
  return array_of(InputPtr{tile.data}, DType::float32, rows, tile.pitch).rows(0, {});
}

inline simd::Targets targets_of(Tile tile, int rows) {
  return array_of(OutputPtr{tile.data}, DType::float32, rows, tile.pitch).rows(0, {});
}

// Calls body(token, tile) for all of them in parallel. A token has `rows` rows.
void for_each_tile(const Machine& machine, std::int64_t tokens, ColumnTiles tiles,
                   std::int64_t rows, auto body) {
  const std::int64_t count = tiles.count();
  parallel_for(machine.threads, tokens * count, rows * tiles[0].count, [&](Range64 items) {
    for (std::int64_t item = items.begin; item < items.end; ++item)
      body(item / count, item % count);
  });
}

}  // namespace hyperfuse::mhc::cpu
