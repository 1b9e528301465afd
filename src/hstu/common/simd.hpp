// The inner loops over time buckets. simd.cpp defines them, and is compiled once for each
// instruction set.
#pragma once

#include <numeric>

#include "hstu/common/buckets.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::simd {

// A table by bucket has room for kPadding entries past the last.
constexpr int table_size(int buckets) { return buckets + kPadding; }

struct alignas(64) BucketSum {
  double values[8];

  double total() const { return std::accumulate(values, values + 8, 0.0); }
};

struct BucketKernels {
  // Arrays of times, buckets and terms are padded. `out` is not, and takes `bytes` of each entry.
  void (*bucket_integers)(const hstu::Buckets&, std::int64_t now, const std::int64_t* times,
                          std::int32_t* buckets, int count);
  void (*bucket_reals)(const hstu::Buckets&, double now, const double* times, std::int32_t* buckets,
                       int count);
  void (*look_up)(const void* table, const std::int32_t* buckets, void* out, int bytes, int count);
  void (*add_by_bucket)(const float* terms, const std::int32_t* buckets, BucketSum* sums,
                        int count);
};

HF_DECLARE_SIMD_TABLE(BucketKernels, kBucketKernels)

inline BucketKernels bucket_kernels(Backend backend) {
  return HF_SIMD_TABLE(backend, kBucketKernels);
}

}  // namespace hyperfuse::simd
