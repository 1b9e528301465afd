// What this processor can run, and what an operator on it works with.
#pragma once

#include <functional>

#include "core/call.hpp"
#include "core/parallel.hpp"
#include "simd/kernels.hpp"

namespace hyperfuse::simd {

inline constexpr bool kBuilt = HYPERFUSE_SIMD;

// `avx512`, `avx2` or `reference`.
Backend best_backend();

struct Machine : Kernels {
  Backend backend;
  ThreadPool& threads;

  // The fastest that is accurate enough for factors of this type.
  const Gemm& gemm_for(DType dtype) const;

  template <class Time>
  void find_buckets(const hstu::Buckets& buckets, Time now, const Time* times, std::int32_t* found,
                    int count) const {
    if constexpr (std::is_integral_v<Time>) {
      bucket_integers(buckets, now, times, found, count);
    } else {
      bucket_reals(buckets, now, times, found, count);
    }
  }

  // `widen` for any strides, and bool and float64 too.
  void load(const Block& source, Tile target) const;
  // `narrow`, and for float64 too.
  void store(Tile source, int rows, int columns, float factor, void* target, DType dtype,
             std::int64_t stride) const;
};

// For a call that `is_vectorised`.
void enqueue(Call& call, std::function<void(const Machine&)> work);

}  // namespace hyperfuse::simd
