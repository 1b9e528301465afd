// The special-function unit's approximations, one instruction each. Subnormals flush to zero.
#pragma once

#include "core/portable.hpp"

namespace hyperfuse::ptx {

// Within 1 ulp.
HF_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp.
HF_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22, or above 2 within that share of the result.
HF_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Relative error up to 2^-11.
HF_DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace hyperfuse::ptx
