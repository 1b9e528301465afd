// Scalar functions for the shared formulas: double on the host, float on the GPU.
#pragma once

#include <cmath>
#include <numbers>

#include "core/portable.hpp"

#ifdef __CUDACC__
#include "ptx/math.cuh"
#endif

namespace hyperfuse::math {

#ifdef __CUDACC__
#define HF_FORMULA HF_DEVICE
HF_DEVICE float reciprocal(float x) { return ptx::reciprocal(x); }
HF_DEVICE float exp(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }
HF_DEVICE float sqrt(float x) { return ptx::sqrt(x); }
HF_DEVICE float rsqrt(float x) { return rsqrtf(x); }
HF_DEVICE float max(float a, float b) { return fmaxf(a, b); }
// CUDA code is built without contraction, so that a formula has the same bits in every kernel.
HF_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
#else
#define HF_FORMULA inline
inline double reciprocal(double x) { return 1 / x; }
inline double exp(double x) { return std::exp(x); }
inline double sqrt(double x) { return std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
inline double max(double a, double b) { return std::fmax(a, b); }
inline double multiply_add(double a, double b, double c) { return a * b + c; }
#endif

template <class Real>
HF_FORMULA Real sigmoid(Real x) {
  return reciprocal(1 + exp(-x));
}

}  // namespace hyperfuse::math
