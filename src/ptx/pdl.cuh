// Programmatic dependent launch (sm_90): a kernel may start while the one before it drains.
#pragma once

namespace hyperfuse::ptx {

// Waits for the previous kernel to end, and for its writes.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this, or has ended.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void pdl_wait_and_trigger() {
  pdl_wait();
  pdl_trigger();
}

}  // namespace hyperfuse::ptx
