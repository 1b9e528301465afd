// The encoder's inner loops. simd.cpp defines them, and is compiled once for each instruction set.
#pragma once

#include <span>

#include "hstu/encode_positions/params.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::simd {

struct EncoderKernels {
  void (*encode)(const hstu::EncodeParams&, Range64 rows);
  // Adds those rows of `x`, after dropout, to `sums`, which is padded.
  void (*add_rows)(const hstu::EncodeParams&, std::span<const int> rows, float* sums);
};

HF_DECLARE_SIMD_TABLE(EncoderKernels, kEncoderKernels)

inline EncoderKernels encoder_kernels(Backend backend) {
  return HF_SIMD_TABLE(backend, kEncoderKernels);
}

}  // namespace hyperfuse::simd
