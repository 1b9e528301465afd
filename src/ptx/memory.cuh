// Prefetches and stores for global memory.
#pragma once

#include <cstdint>

namespace hyperfuse::ptx {

// Safe before `pdl_wait_and_trigger`, since all writes go through L2.
__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// For the other blocks of this kernel to poll. They may see the words arrive one by one.
// NOLINTBEGIN(readability-non-const-parameter,misc-const-correctness): the assembly writes.
__device__ __forceinline__ void store_relaxed(uint4* address, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}
// NOLINTEND(readability-non-const-parameter,misc-const-correctness)

__device__ __forceinline__ uint4 load_relaxed(const uint4* address) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address)
               : "memory");
  return words;
}

// One predicated 16-byte store.
// NOLINTNEXTLINE(misc-const-correctness): the assembly writes through `address`.
__device__ __forceinline__ void store_if(bool condition, void* address,
                                         const std::uint32_t (&words)[4]) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5};\n"
      "}" ::"r"(static_cast<int>(condition)),
      "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

}  // namespace hyperfuse::ptx
