#pragma once

namespace hyperfuse::ptx {

// Reads the special register again at every call.
__device__ __forceinline__ unsigned read_thread_index() {
  unsigned index;  // NOLINT(misc-const-correctness): the assembly writes it.
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

}  // namespace hyperfuse::ptx
