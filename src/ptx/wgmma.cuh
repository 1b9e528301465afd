// A warpgroup's asynchronous matrix product (sm_90a): sum [64 x N] (+)= a [64 x 16] b [16 x N].
//
// Warp w holds rows 16 w to 16 w + 15 of `sum`, as N / 8 accumulators of ptx/mma.cuh side by side,
// and the same rows of an `a` in registers.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <type_traits>

#include "ptx/fence_operand.cuh"

// NOLINTBEGIN(misc-const-correctness): the assembly writes.
namespace hyperfuse::ptx {

// Describes a 16-bit matrix in shared memory whose rows are `kRowBytes` (64 or 128) long and
// swizzled at that length. A transposed `b` wider than a row goes on `panel_bytes` further.
template <int kRowBytes>
__device__ __forceinline__ std::uint64_t matrix_descriptor(std::uint32_t address,
                                                           std::uint32_t panel_bytes) {
  static_assert(kRowBytes == 64 || kRowBytes == 128);
  constexpr std::uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2;
  constexpr std::uint64_t kEightRows = 8 * kRowBytes;
  return kSwizzle << 62U | (kEightRows / 16) << 32U | (panel_bytes / 16) << 16U | address / 16;
}

// The descriptor of the matrix `bytes` further on. No carry leaves the low word.
__device__ __forceinline__ std::uint64_t advanced(std::uint64_t descriptor, std::uint32_t bytes) {
  return (descriptor & 0xFFFFFFFF00000000ULL) |
         (static_cast<std::uint32_t>(descriptor) + bytes / 16);
}

// Needed before a group of wgmma whose registers other instructions have accessed.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `kPending` committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Inline assembly has no arrays, so each width needs its registers spelled out.
// clang-format off
#define HF_SUM_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define HF_SUM_32 HF_SUM_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HF_SUM_64 HF_SUM_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HF_SUM_128 HF_SUM_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71" \
  ", %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103" \
  ", %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"

#define HF_BIND_4(i) "+f"(sum[i]), "+f"(sum[(i) + 1]), "+f"(sum[(i) + 2]), "+f"(sum[(i) + 3])
#define HF_BIND_16(i) HF_BIND_4(i), HF_BIND_4((i) + 4), HF_BIND_4((i) + 8), HF_BIND_4((i) + 12)
#define HF_BIND_32(i) HF_BIND_16(i), HF_BIND_16((i) + 16)
#define HF_BIND_64(i) HF_BIND_32(i), HF_BIND_32((i) + 32)
#define HF_BIND_128(i) HF_BIND_64(i), HF_BIND_64((i) + 64)

#define HF_WGMMA_TYPED(type, n, count, flag, operands, ...)                                  \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " flag ", 0;\n"                         \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type               \
               " {" HF_SUM_##count "}, " operands ";\n}"                                     \
               : HF_BIND_##count(0) : "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define HF_WGMMA(...)                                                                        \
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {                                          \
    HF_WGMMA_TYPED("bf16", __VA_ARGS__);                                                     \
  } else {                                                                                   \
    HF_WGMMA_TYPED("f16", __VA_ARGS__);                                                      \
  }

// The rows of `b` in memory run along the 16 summed values, or along N if `kTransposed`.
// `kTransposedA` says the same of `a` and M.
// p0 to p6 are the operands that follow the `count` accumulators.
#define HF_DEFINE_WGMMA(n, count, p0, p1, p2, p3, p4, p5, p6)                                \
  template <class T, bool kTransposed>                                                       \
  __device__ __forceinline__ void wgmma(float (&sum)[count], const std::uint32_t (&a)[4], std::uint64_t b,    \
                       bool accumulate) {                                                    \
    HF_WGMMA(n, count, p0, "{" p3 ", " p4 ", " p5 ", " p6 "}, " p1 ", add, 1, 1, " p2,       \
             "l"(b), "n"(int{kTransposed}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))      \
  }                                                                                          \
  template <class T, bool kTransposed, bool kTransposedA = false>                            \
  __device__ __forceinline__ void wgmma(float (&sum)[count], std::uint64_t a, std::uint64_t b,                \
                       bool accumulate) {                                                    \
    HF_WGMMA(n, count, p0, p3 ", " p1 ", add, 1, 1, " p4 ", " p2,                            \
             "l"(b), "n"(int{kTransposed}), "l"(a), "n"(int{kTransposedA}))                  \
  }

HF_DEFINE_WGMMA(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
HF_DEFINE_WGMMA(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
HF_DEFINE_WGMMA(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
HF_DEFINE_WGMMA(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

// In tf32, a is [64 x 8], and the rows of `b` always run along the summed values.
#define HF_WGMMA_TF32(n, count, flag, operands, ...)                                         \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " flag ", 0;\n"                         \
               "wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32"                     \
               " {" HF_SUM_##count "}, " operands ", add, 1, 1;\n}"                          \
               : HF_BIND_##count(0) : "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define HF_DEFINE_WGMMA_TF32(n, count, p0, p1, p2, p3, p4, p5)                               \
  __device__ __forceinline__ void wgmma_tf32(float (&sum)[count], const std::uint32_t (&a)[4], \
                                             std::uint64_t b, bool accumulate) {             \
    HF_WGMMA_TF32(n, count, p0, "{" p2 ", " p3 ", " p4 ", " p5 "}, " p1,                     \
                  "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                       \
  }

HF_DEFINE_WGMMA_TF32(32, 16, "%16", "%17", "%18", "%19", "%20", "%21")
HF_DEFINE_WGMMA_TF32(64, 32, "%32", "%33", "%34", "%35", "%36", "%37")
HF_DEFINE_WGMMA_TF32(128, 64, "%64", "%65", "%66", "%67", "%68", "%69")
// clang-format on

__device__ __forceinline__ void wgmma_tf32(float (&sum)[16], std::uint64_t a, std::uint64_t b,
                                           bool accumulate) {
  HF_WGMMA_TF32(32, 16, "%16", "%17, %18", "l"(a), "l"(b));
}

}  // namespace hyperfuse::ptx
// NOLINTEND(misc-const-correctness)
