// mHC's own inner loops. simd.cpp defines them, and is compiled once for each instruction set.
#pragma once

#include "mhc/common/params.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::simd {

// n x n matrices: `comb` from the logits, or with `grad_comb` their gradient. That may be in place.
struct Matrices {
  int count, streams;
  mhc::Iteration<float> iteration;
  const float* logits;
  const float* grad_comb;
  float* results;
};

struct MhcKernels {
  void (*sinkhorn)(const Matrices&);
};

HF_DECLARE_SIMD_TABLE(MhcKernels, kMhcKernels)

inline MhcKernels mhc_kernels(Backend backend) { return HF_SIMD_TABLE(backend, kMhcKernels); }

}  // namespace hyperfuse::simd
