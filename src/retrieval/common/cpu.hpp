// Rows of the queries and the table, as the CPU's general kernels take them.
#pragma once

#include <vector>

#include "core/dtype.hpp"
#include "retrieval/common/params.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::retrieval::cpu {

inline const void* address_of(const Matrix& matrix, std::int64_t row) {
  return matrix.first.as<std::byte>() + row * matrix.stride * size_of(matrix.dtype);
}

inline simd::Block block_of(const Matrix& matrix, std::int64_t first, int rows, int width) {
  return {address_of(matrix, first), matrix.dtype, rows, width, matrix.stride};
}

// A tile that owns its memory, which starts as zeros on a cache line.
class Buffer : public simd::Tile {
 public:
  Buffer(int rows, int columns)
      : Tile{nullptr, simd::pitch_for(columns)}, lines_(rows * pitch / kLineValues) {
    data = lines_.front().values;
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

 private:
  static constexpr int kLineValues = 16;
  struct alignas(64) Line {
    float values[kLineValues];
  };

  std::vector<Line> lines_;
};

}  // namespace hyperfuse::retrieval::cpu
