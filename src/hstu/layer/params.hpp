// A layer's matrix products on a GPU, where they are not the framework's.
#pragma once

#include "core/call.hpp"

namespace hyperfuse::hstu {

// out = a b^T + bias, in tf32. Strides are in elements. A library takes the host several times as
// long to launch it, which is all that a small model's step waits for.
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

// x [rows, depth] weight^T + bias + residual, in a 16-bit type. Every row is aligned, and every
// count of columns is a multiple of 8.
struct FusedLinearParams {
  DType dtype;
  int rows, width, depth;
  InputRows x, weight;
  bool is_weight_transposed;  // Then it is [depth, width].
  InputPtr bias;              // May be null, as `residual` and `activated` may.
  InputRows residual;
  OutputRows out;  // It gets the first `out_width` columns,
  int out_width;
  OutputRows activated;  // and this the SiLU of those from `first_activated` on.
  int first_activated;
};

// grad_weight = grad^T x, and grad_bias = the sum of grad's rows, with the same shapes and limits.
struct WeightGradientParams {
  DType dtype;
  int rows, width, depth;
  int splits;  // Of the rows. Each has at least one step of the mainloop.
  InputRows x, grad;
  OutputPtr grad_weight, grad_bias;
};

namespace sm80 {
void run(const LinearParams& params, Call& call);
}

namespace sm90 {
void run(const FusedLinearParams& params, Call& call);
void run(const WeightGradientParams& params, Call& call);
}  // namespace sm90

}  // namespace hyperfuse::hstu
