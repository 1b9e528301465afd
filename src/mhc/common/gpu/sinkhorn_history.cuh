// Kernels that run Sinkhorn's backward, a thread a matrix, with its divisors in shared memory.
#pragma once

#include <algorithm>

#include "gpu/launch.cuh"
#include "mhc/common/sinkhorn.hpp"

namespace hyperfuse::mhc::sm80 {

inline constexpr int kMaxHistoryThreads = 64;

inline gpu::Launch history_launch(std::int64_t matrices, int streams, int iters) {
  constexpr int kSharedBytes = 48 * 1024;
  const int bytes = history_size(streams, iters) * static_cast<int>(sizeof(float));
  const int threads = std::min(kSharedBytes / bytes, kMaxHistoryThreads);
  return {
      .blocks = ceil_div(matrices, threads), .threads = threads, .shared_bytes = threads * bytes};
}

HF_DEVICE History<float> thread_history() {
  extern __shared__ float divisors[];
  return {divisors + threadIdx.x, static_cast<int>(blockDim.x)};
}

HF_DEVICE std::int64_t thread_matrix() {
  return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

}  // namespace hyperfuse::mhc::sm80
