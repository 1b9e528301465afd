// What this processor can run, and what an operator on it works with.
#pragma once

#include <functional>

#include "core/call.hpp"
#include "core/device.hpp"
#include "core/parallel.hpp"
#include "simd/kernels.hpp"

namespace hyperfuse::simd {

struct Machine : Kernels {
  Backend backend;
  ThreadPool& threads;

  // The fastest that is accurate enough for factors of this type.
  const Gemm& gemm_for(DType dtype) const;

  // `widen` for any strides, and bool and float64 too.
  void load(const Block& source, Tile target) const;
  // `narrow`, and for float64 too.
  void store(Tile source, int rows, int columns, float factor, void* target, DType dtype,
             std::int64_t stride) const;
};

// Picks the back end's copy of a table from HF_DECLARE_SIMD_TABLE.
#if HYPERFUSE_SIMD && defined(__aarch64__)
#define HF_SIMD_TABLE(backend, table) (void(backend), simd::neon::table)
#elif HYPERFUSE_SIMD
#define HF_SIMD_TABLE(backend, table) \
  ((backend) == Backend::avx512 ? simd::avx512::table : simd::avx2::table)
#else
#define HF_SIMD_TABLE(backend, table) \
  (void(backend), std::remove_const_t<decltype(simd::avx2::table)>{})
#endif

// For a call whose back end is avx2, avx512 or neon.
void enqueue(Call& call, std::function<void(const Machine&)> work);

}  // namespace hyperfuse::simd
