// The loss's inner loops over rows that lie anywhere. simd.cpp is compiled for each instruction
// set.
#pragma once

#include "simd/machine.hpp"

namespace hyperfuse::simd {

// The rows themselves are not padded, but every array of floats is.
struct GatheredRows {
  const void* const* rows;
  int count, width;
  DType dtype;
};

struct LossKernels {
  // Each row's dot product with `query`, and with itself.
  void (*score)(const GatheredRows&, const float* query, float* dots, float* squares);
  // sum = `kept` sum + the rows times their weights
  void (*add_rows)(const GatheredRows&, const float* weights, float kept, float* sum);
  // Raises `maximum` to the scores', replaces each by exp(score - maximum), and returns their sum.
  float (*exponentiate)(float* scores, int count, float& maximum);
};

HF_DECLARE_SIMD_TABLE(LossKernels, kLossKernels)

inline LossKernels loss_kernels(Backend backend) { return HF_SIMD_TABLE(backend, kLossKernels); }

}  // namespace hyperfuse::simd
