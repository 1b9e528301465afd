#pragma once

#include "gpu/rows.cuh"
#include "math/dropout.hpp"

namespace hyperfuse::hstu::sm80 {

// Drops values of the run at that column.
HF_DEVICE void drop(float (&values)[gpu::kRun], const Dropout& dropout, std::uint64_t key,
                    std::int64_t row, int column) {
  if (!dropout) return;
  Philox bits = Dropout::counter(row, 0, column);
  bits.encrypt(key);
  HF_UNROLL
  for (int i = 0; i < gpu::kRun; ++i) values[i] *= dropout.factor<float>(bits.half_word(i));
}

}  // namespace hyperfuse::hstu::sm80
