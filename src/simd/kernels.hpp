// The CPU's general inner loops, each on one thread and on what fits its caches. kernels.cpp
// defines them, and is compiled once for each instruction set. The operators do the threading and
// blocking.
//
// No result's bits depend on how many other rows the same call has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/portable.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::simd {

// Buffers are padded to a multiple of this many columns, so kernels need no remainder loop.
inline constexpr int kPadding = 32;

// The extra cache line keeps consecutive rows out of the same cache sets.
constexpr int pitch_for(int columns) { return round_up(columns, kPadding) + 16; }

// A view of a tensor. Strides are in elements.
struct Block {
  const void* data;
  DType dtype;
  int rows, columns;
  std::int64_t row_stride, column_stride = 1;

  Block transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

// Memory that will be accessed next, for a GEMM to prefetch. The rows are contiguous.
using Upcoming = std::span<const Block>;

// fp32 rows, padded.
struct Tile {
  float* data = nullptr;
  std::int64_t pitch = 0;

  float* operator[](std::int64_t row) const { return data + row * pitch; }
  Tile from_row(std::int64_t row) const { return {(*this)[row], pitch}; }
  Tile from_column(std::int64_t column) const { return {data + column, pitch}; }
  Block block(int rows, int columns) const { return {data, DType::float32, rows, columns, pitch}; }
};

// A first row, then rows with a constant stride. This lets h and the streams form one operand.
template <class Byte>
struct BasicRows {
  Byte* first;
  Byte* second;
  std::int64_t stride;  // In bytes.
  std::int64_t count;
  DType dtype;

  Byte* operator[](std::int64_t i) const { return i == 0 ? first : second + (i - 1) * stride; }
  // Prepends `row`. This one's own rows must be evenly spaced from the first on.
  BasicRows after(const BasicRows& row) const {
    return {row.first, first, stride, count + 1, dtype};
  }
};

using Sources = BasicRows<const std::byte>;
using Targets = BasicRows<std::byte>;

// targets[j] = the sum over s of weights[s source_step + j target_step] sources[s]
// The two have the same type, or one is fp32. A single target may be one of the sources.
struct Combination {
  Sources sources;
  Targets targets;
  std::int64_t width;
  const float* weights;
  int source_step = 1, target_step = 1;
};

// results[i result_pitch + j] = left[i] . right[j]. Neither need be padded.
struct DotProducts {
  Block left, right;  // fp32, of one width, with contiguous rows.
  float* results;
  int result_pitch;
  Upcoming upcoming = {};
};

inline constexpr int kMaxDotRows = 6;

// result (+)= left right, where `left` is fp32 and `right` has as many rows as that has columns.
struct GemmProblem {
  Block left;
  Tile right, result;
  int columns;
  bool adds;
  Upcoming upcoming = {};
};

// A GEMM implementation.
struct Gemm {
  int block_rows;  // The best number of rows for `left`.
  // The result's columns are written up to a multiple of this. Its rows may be, to one of kPadding.
  int granule;
  // Called before and after a thread's GEMMs.
  void (*begin)();
  void (*end)();
  // Packs a tile as a `right` operand, in place. It may write rows up to a multiple of kPadding.
  void (*prepare)(Tile right, int rows, int columns);
  void (*multiply)(const GemmProblem&);
};

struct Kernels {
  // Pads each row with zeros. bf16, fp16 or fp32, and one of the strides is 1.
  void (*widen)(const Block& source, Tile target);
  // `target` gets `factor` times each row. Its stride is in elements.
  void (*narrow)(Tile source, int rows, int columns, float factor, void* target, DType dtype,
                 std::int64_t stride);
  void (*combine)(const Combination&);
  // Row by row. The rows of either may overlap, and the columns are rounded up to kPadding.
  void (*add)(Tile source, Tile target, int rows, int columns);

  float (*dot)(const float* padded, const float* other, int count);
  void (*dots)(const DotProducts&);
  int dot_rows;  // The best number of rows for `left`.
  Gemm exact;
};

// Declares a table of functions that is compiled once for each instruction set.
#define HF_DECLARE_SIMD_TABLE(Type, table) \
  namespace neon {                         \
  extern const Type table;                 \
  }                                        \
  namespace avx2 {                         \
  extern const Type table;                 \
  }                                        \
  namespace avx512 {                       \
  extern const Type table;                 \
  }

HF_DECLARE_SIMD_TABLE(Kernels, kKernels)

namespace avx512 {
// It rounds both factors to bf16. `left` has at most 256 columns.
extern const Gemm kAmx;
}  // namespace avx512

}  // namespace hyperfuse::simd
