// Keeps the compiler from moving work on some registers across this point, or from assuming
// anything of their values. It is no instruction.
#pragma once

#include <cstdint>

// NOLINTBEGIN(misc-const-correctness): the assembly writes.
namespace hyperfuse::ptx {

__device__ __forceinline__ void fence_operand(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}
__device__ __forceinline__ void fence_operand(std::uint32_t& value) {
  asm volatile("" : "+r"(value)::"memory");
}

__device__ __forceinline__ void fence_operand(std::uint64_t& value) {
  asm volatile("" : "+l"(value)::"memory");
}

template <class T, int kCount>
__device__ __forceinline__ void fence_operand(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) fence_operand(values[i]);
}

}  // namespace hyperfuse::ptx
// NOLINTEND(misc-const-correctness)
