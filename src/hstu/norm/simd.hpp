// The inner loops of hstu/norm/params.hpp's operators, each for some rows on one thread.
// simd.cpp defines them, and is compiled once for each instruction set.
#pragma once

#include "hstu/norm/params.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::simd {

// A norm's weight and bias, and the sums of their gradients: fp32 for each column, as [groups,
// size rounded up to kPadding]. The weights are 0 in the padding. The sums may be null.
struct NormColumns {
  const float* weight;
  const float* bias;
  float* grad_weight = nullptr;
  float* grad_bias = nullptr;
};

struct NormKernels {
  void (*layer_norm)(const hstu::LayerNormParams&, NormColumns, Range64 rows);
  void (*swish_norm)(const hstu::SwishNormParams&, NormColumns, Range64 rows);
  void (*gated_norm)(const hstu::GatedNormParams&, NormColumns, Range64 rows);
  void (*silu)(const hstu::SiluParams&, Range64 rows);
  // `sums` is padded.
  void (*add_rows)(const hstu::ColumnSumParams&, float* sums, Range64 rows);
};

HF_DECLARE_SIMD_TABLE(NormKernels, kNormKernels)

inline NormKernels norm_kernels(Backend backend) { return HF_SIMD_TABLE(backend, kNormKernels); }

}  // namespace hyperfuse::simd
