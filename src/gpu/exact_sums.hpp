// Sums that many threads add floats to with atomics, in any order, with the same result.
//
// Each entry has a double for every 8 exponents. The floats in such a *bin* are whole multiples of
// 2^-31 of its top, so adding them is exact until the sum is 2^22 times that top. After that the
// order can change a sum's last bit as a double.
#pragma once

#include <cstdint>

#include "core/call.hpp"
#include "core/portable.hpp"

namespace hyperfuse::gpu {

struct ExactSums {
  static constexpr int kBins = 32;

  double* bins = nullptr;  // [copies, kBins, entries]; null if nobody wants the sums.
  int entries = 0;
  int copies = 0;  // A power of two. Blocks spread over them, so that few wait for one address.

  HF_HOST_DEVICE explicit operator bool() const { return bins != nullptr; }

#ifdef __CUDACC__
  HF_DEVICE void add(int entry, float value) const {
    const unsigned bin =
        (blockIdx.x & (copies - 1)) * kBins + (__float_as_uint(value) >> 26U) % kBins;
    atomicAdd(bins + (bin * entries + entry), static_cast<double>(value));
  }
#endif
};

// Queues their clearing. At most 2^27 entries.
ExactSums plan_exact_sums(int entries, Call& call);

// A factor for the totals, of which a part may be on the device.
struct Factor {
  double number = 1;
  const float* value = nullptr;
};

// Queues the kernel that rounds the totals into `target`.
void write_exact_sums(const ExactSums& sums, Factor factor, Out target, DType dtype, Call& call);

}  // namespace hyperfuse::gpu
