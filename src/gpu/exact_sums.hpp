// Order-independent atomic accumulation of floats.
//
// Each entry has one double, a bin, for every 8 exponents. The floats in a bin are multiples of
// 2^-31 of its largest value, so additions are exact until the sum reaches 2^22 times that value.
// Beyond that the order can change the double's last bit.
#pragma once

#include <cstdint>

#include "core/call.hpp"
#include "core/portable.hpp"

namespace hyperfuse::gpu {

struct ExactSums {
  static constexpr int kBins = 32;

  double* bins = nullptr;  // [copies, kBins, entries]; null if the result is not needed.
  int entries = 0;
  int copies = 0;  // A power of two. Blocks use different copies, to reduce contention.

  HF_HOST_DEVICE explicit operator bool() const { return bins != nullptr; }

  HF_HOST_DEVICE std::int64_t size() const { return std::int64_t{copies} * kBins * entries; }

#ifdef __CUDACC__
  // Every thread of an earlier kernel calls this.
  HF_DEVICE void clear() const {
    for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size();
         i += gridDim.x * blockDim.x)
      bins[i] = 0;
  }

  HF_DEVICE void add(int entry, float value) const {
    const unsigned bin =
        (blockIdx.x & (copies - 1)) * kBins + (__float_as_uint(value) >> 26U) % kBins;
    atomicAdd(bins + (bin * entries + entry), static_cast<double>(value));
  }
#endif
};

// Allocates the bins, which are yet to be cleared. At most 2^27 entries.
ExactSums plan_exact_sums(int entries, Call& call);

// Scales the totals by `number` and, if not null, by the device scalar `value`.
struct Factor {
  double number = 1;
  const float* value = nullptr;
};

struct ExactResult {
  ExactSums sums;
  OutputPtr target;
  DType dtype;
};

// Queues one kernel that rounds the totals of both into their targets. Either may have no sums.
void write_exact_sums(const ExactResult& one, const ExactResult& other, Factor factor, Call& call);

}  // namespace hyperfuse::gpu
