// A thread's asynchronous copies from global to shared memory (sm_80 and later).
#pragma once

#include <cstdint>

// NOLINTBEGIN(misc-const-correctness): the assembly writes.
namespace hyperfuse::ptx {

// Reads only the first `bytes` of `source`, from 0 to 16, and writes zeros for the rest.
__device__ __forceinline__ void cp_async(int bytes, void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "r"(bytes)
               : "memory");
}

// Copies 16 bytes to an address in shared memory. Unless they `exist`, it reads nothing and writes
// zeros.
__device__ __forceinline__ void cp_async_or_zeros(bool exist, std::uint32_t target,
                                                  const void* source) {
  asm volatile(
      "{\n"
      ".reg .pred ignore;\n"
      "setp.eq.b32 ignore, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, ignore;\n"
      "}" ::"r"(target),
      "l"(source), "r"(static_cast<int>(exist))
      : "memory");
}

// Copies 4 bytes through L1. Unless they `exist`, it reads nothing and writes zeros.
__device__ __forceinline__ void cp_async_word(bool exist, void* target, const void* source) {
  asm volatile(
      "{\n"
      ".reg .pred ignore;\n"
      "setp.eq.b32 ignore, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 4, ignore;\n"
      "}" ::"r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
      "l"(source), "r"(static_cast<int>(exist))
      : "memory");
}

// Copies 4, 8 or 16 bytes, through L1.
template <int kBytes>
__device__ __forceinline__ void cp_async_cached(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "n"(kBytes)
               : "memory");
}

// One predicated copy of 4, 8 or 16 bytes, to an address in shared memory.
template <int kBytes>
__device__ __forceinline__ void cp_async_if(bool condition, std::uint32_t target,
                                            const void* source) {
#define HF_CP_ASYNC_IF(cache)                 \
  asm volatile(                               \
      "{\n"                                   \
      ".reg .pred wanted;\n"                  \
      "setp.ne.b32 wanted, %0, 0;\n"          \
      "@wanted cp.async." cache               \
      ".shared.global [%1], [%2], %3;\n"      \
      "}" ::"r"(static_cast<int>(condition)), \
      "r"(target), "l"(source), "n"(kBytes)   \
      : "memory")
  if constexpr (kBytes == 16) {
    HF_CP_ASYNC_IF("cg");
  } else {
    HF_CP_ASYNC_IF("ca");
  }
#undef HF_CP_ASYNC_IF
}

__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace hyperfuse::ptx
// NOLINTEND(misc-const-correctness)
