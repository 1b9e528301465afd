// Software prefetch into L2, a few cache lines after each register tile of a GEMM. Issued all at
// once, the prefetches would fill the core's miss queue and stall it.
#pragma once

#include "simd/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {

class Prefetcher {
 public:
  Prefetcher(Upcoming blocks, int steps) : blocks_(blocks) {
    int lines = 0;
    for (const Block& block : blocks) lines += block.rows * ceil_div(row_bytes(block), kLine);
    lines_per_step_ = ceil_div(lines, larger(steps, 1));
  }

  HF_INLINE void step() {
    for (int lines = lines_per_step_; lines > 0; --lines, next_ += kLine) {
      if (next_ >= row_end_ && !start_row()) return;
      __builtin_prefetch(next_, 0, 2);
    }
  }

 private:
  static constexpr int kLine = 64;

  static int row_bytes(const Block& block) { return block.columns * size_of(block.dtype); }

  bool start_row() {
    for (; !blocks_.empty(); blocks_ = blocks_.subspan(1), row_ = 0) {
      const Block& block = blocks_.front();
      if (row_ >= block.rows) continue;
      next_ = static_cast<const std::byte*>(block.data) +
              row_++ * block.row_stride * size_of(block.dtype);
      row_end_ = next_ + row_bytes(block);
      return true;
    }
    return false;
  }

  Upcoming blocks_;
  int lines_per_step_;
  int row_ = 0;
  const std::byte* next_ = nullptr;
  const std::byte* row_end_ = nullptr;
};

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
