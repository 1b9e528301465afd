#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace hyperfuse::gpu {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that the next call starts clean.
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

}  // namespace hyperfuse::gpu
