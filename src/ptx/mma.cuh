// A warp's matrix instructions. Lane 4 g + t holds, of a 16 x 8 accumulator, columns 2 t and
// 2 t + 1 of row g in [0] and [1], and of row g + 8 in [2] and [3].
#pragma once

#include <cstdint>

// NOLINTBEGIN(misc-const-correctness): the assembly writes.
namespace hyperfuse::ptx {

#define HF_MMA(shape_and_types)                                                   \
  asm volatile("mma.sync.aligned." shape_and_types                                \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sum += a [16 x 16] b [16 x 8]. a[0] and a[2] are in row g, a[1] and a[3] in row g + 8; b0 meets
// a[0] and a[1], and b1 meets a[2] and a[3].
__device__ __forceinline__ void mma_bf16(float (&sum)[4], const std::uint32_t (&a)[4],
                                         std::uint32_t b0, std::uint32_t b1) {
  HF_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}

__device__ __forceinline__ void mma_fp16(float (&sum)[4], const std::uint32_t (&a)[4],
                                         std::uint32_t b0, std::uint32_t b1) {
  HF_MMA("m16n8k16.row.col.f32.f16.f16.f32");
}

// Half as deep: a [16 x 8] b [8 x 8].
__device__ __forceinline__ void mma_bf16_k8(float (&sum)[4], std::uint32_t a0, std::uint32_t a1,
                                            std::uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// With one tf32 value a register: a [16 x 8] b [8 x 8].
__device__ __forceinline__ void mma_tf32(float (&sum)[4], const std::uint32_t (&a)[4],
                                         std::uint32_t b0, std::uint32_t b1) {
  HF_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

#undef HF_MMA

// Four 8 x 8 matrices of 16-bit values. Lane 8 m + r gives the address of row r of matrix m.
__device__ __forceinline__ void ldmatrix(std::uint32_t (&words)[4], std::uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

// The same, with each matrix transposed.
__device__ __forceinline__ void ldmatrix_transposed(std::uint32_t (&words)[4],
                                                    std::uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

__device__ __forceinline__ void ldmatrix_transposed(std::uint32_t (&words)[4],
                                                    const void* shared_row) {
  ldmatrix_transposed(words, static_cast<std::uint32_t>(__cvta_generic_to_shared(shared_row)));
}

// An 8 x 8 matrix of 16-bit values, of which lane 4 g + t has columns 2 t and 2 t + 1 of row g.
__device__ __forceinline__ std::uint32_t movmatrix(std::uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// sm_90 and later.
__device__ __forceinline__ void stmatrix(std::uint32_t row_address,
                                         const std::uint32_t (&words)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace hyperfuse::ptx
// NOLINTEND(misc-const-correctness)
