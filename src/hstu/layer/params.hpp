// A small matrix product of a layer on a GPU, in tf32. A library's takes the host several times as
// long to launch, which is all that a small model's step waits for.
#pragma once

#include "core/call.hpp"

namespace hyperfuse::hstu {

// out = a b^T + bias, in float32. Strides are in elements.
struct LinearParams {
  struct Factor {
    const float* data;
    std::int64_t row_stride, column_stride;
    int rows;
  };

  Factor a, b;
  int columns;  // Of both.
  const float* bias = nullptr;
  std::int64_t bias_stride = 0;
  float* out = nullptr;
  // If not null, it gets the SiLU of the result's columns from `first_activated` on.
  float* activated = nullptr;
  int first_activated = 0;
  // A weight's gradient sums over many columns, so blocks share them.
  bool is_split = false;
  float* row_sums = nullptr;  // Of `a`, with `is_split`: the bias's gradient.
};

namespace sm80 {
void run(const LinearParams& params, Call& call);
}

}  // namespace hyperfuse::hstu
