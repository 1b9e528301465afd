// Copies that tell L2 how long to keep what they read (sm_80 and later).
#pragma once

#include <cstdint>

// NOLINTBEGIN(misc-const-correctness): the assembly writes.
namespace hyperfuse::ptx {

struct CachePolicy {
  std::uint64_t bits;
};

__device__ __forceinline__ CachePolicy evict_first() {
  CachePolicy policy;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.bits));
  return policy;
}

// One predicated copy of 16 bytes, to an address in shared memory.
__device__ __forceinline__ void cp_async_if(bool condition, std::uint32_t target,
                                            const void* source, CachePolicy policy) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::cache_hint [%1], [%2], 16, %3;\n"
      "}" ::"r"(static_cast<int>(condition)),
      "r"(target), "l"(source), "l"(policy.bits)
      : "memory");
}

}  // namespace hyperfuse::ptx
// NOLINTEND(misc-const-correctness)
