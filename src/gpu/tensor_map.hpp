// TMA descriptors whose tiles stop at the end of a sequence.
//
// TMA bounds a tile only by the tensor's extent, but the rows after a sequence belong to the next
// one: they may hold NaN, and must not be stored to. So the rows get three axes:
//   1. Size kRowAxis, the row stride. A box that starts `valid` before its end has that many rows.
//   2. The row stride again. Its coordinate is the end of the tile.
//   3. A stride that wraps around 2^64, and so moves back by kRowAxis rows.
// Rows past the bound load as zeros and are not stored, and so are columns past `width`.
//
// Moving the base address back instead would fault: a box wholly out of bounds touches the base.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/pointer.hpp"

namespace hyperfuse::gpu {

inline constexpr int kRowAxis = 1 << 30;

// 16-bit elements, [rows, heads, width]. Strides are in elements, 16-byte aligned and below 2^32.
struct JaggedRows {
  const void* data;
  std::int64_t rows, heads, width;
  std::int64_t row_stride, head_stride;
};

// A tile's rows are 64 or 128 bytes long, and are swizzled at that length in shared memory. Its
// heads follow one another there.
CUtensorMap make_jagged_map(const JaggedRows& tensor, int tile_rows, int tile_columns,
                            int tile_heads = 1);

// 16-bit elements, [sequences, heads, size, size], with such strides. An axis of stride 0 has
// size 1.
struct Matrices {
  const void* data;
  std::int64_t sequences, heads, size;
  std::int64_t sequence_stride, head_stride, row_stride;
};

// Its tiles have 64 columns. Their coordinates are the column, the row, the head, the sequence and
// 0.
CUtensorMap make_matrices_map(const Matrices& tensor, int tile_rows);

// The same for one matrix of any shape.
CUtensorMap make_matrix_map(InputRows matrix, std::int64_t rows, std::int64_t columns,
                            int tile_rows);

struct TileCoordinates {
  int axes[5];  // The column, the three row axes and the head.
};

// The tile that starts at `row`, of which at most `rows_left` rows exist (at least one).
HF_HOST_DEVICE TileCoordinates jagged_tile(int tile_rows, int row, int rows_left, int head,
                                           int column) {
  const int valid = rows_left < tile_rows ? rows_left : tile_rows;
  return {{column, kRowAxis - valid, row + valid, kRowAxis, head}};
}

}  // namespace hyperfuse::gpu
