// HSTU's own inner loops. kernels.cpp defines them, and is compiled once for each instruction set.
#pragma once

#include <array>
#include <numeric>

#include "hstu/formulas/buckets.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::simd {

inline constexpr int kMaxScoreColumns = 128;
using ColumnBits = std::array<std::uint64_t, kMaxScoreColumns / 64>;

// With s = alpha scores + terms and f = scales[row] mask, where a column is visible:
//   scores = f silu(s)      dp = f silu'(s) dp
// and both zero elsewhere. The tiles have the pitch of `scores`.
struct Activation {
  Tile scores;
  int rows, columns;
  float alpha;
  const float* scales;
  // Each may be null.
  float* dp = nullptr;
  const float* terms = nullptr;
  const float* mask = nullptr;
  const ColumnBits* seen = nullptr;
};

// A table by bucket has room for kPadding entries past the last.
constexpr int table_size(int buckets) { return buckets + kPadding; }

struct alignas(64) BucketSum {
  double values[8];

  double total() const { return std::accumulate(values, values + 8, 0.0); }
};

struct HstuKernels {
  void (*activate)(const Activation&);

  // Arrays of times, buckets and terms are padded. `out` is not, and takes `bytes` of each entry.
  void (*bucket_integers)(const hstu::Buckets&, std::int64_t now, const std::int64_t* times,
                          std::int32_t* buckets, int count);
  void (*bucket_reals)(const hstu::Buckets&, double now, const double* times, std::int32_t* buckets,
                       int count);
  void (*look_up)(const void* table, const std::int32_t* buckets, void* out, int bytes, int count);
  void (*add_by_bucket)(const float* terms, const std::int32_t* buckets, BucketSum* sums,
                        int count);
};

namespace neon {
extern const HstuKernels kHstuKernels;
}

namespace avx2 {
extern const HstuKernels kHstuKernels;
}

namespace avx512 {
extern const HstuKernels kHstuKernels;
}

inline HstuKernels hstu_kernels(Backend backend) { return HF_SIMD_TABLE(backend, kHstuKernels); }

}  // namespace hyperfuse::simd
