// Programmatic dependent launch (sm_90): a kernel may start while the one before it drains.
#pragma once

namespace hyperfuse::ptx {

// Waits for the previous kernel's writes, and lets the next kernel start.
__device__ __forceinline__ void pdl_wait_and_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace hyperfuse::ptx
