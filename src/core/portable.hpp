// For code that both the host compiler and nvcc's device pass compile.
#pragma once

#ifdef __CUDACC__
#define HF_HOST_DEVICE __host__ __device__ __forceinline__
#define HF_DEVICE __device__ __forceinline__
#else
#define HF_HOST_DEVICE inline
#endif

// Arrays stay in a GPU's registers only if every loop over them is unrolled.
#ifdef __CUDA_ARCH__
#define HF_UNROLL _Pragma("unroll")
#define HF_NO_UNROLL _Pragma("unroll 1")
#else
#define HF_UNROLL
#define HF_NO_UNROLL
#endif

namespace hyperfuse {

inline constexpr bool kCudaBuilt = HYPERFUSE_CUDA;
inline constexpr bool kSm90Built = HYPERFUSE_SM90;

// The alignment of addresses and strides that vector loads and TMA need, in bytes.
inline constexpr int kAlignment = 16;

// By value: device code cannot take the reference to a constant that std::min and std::max need.
HF_HOST_DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
HF_HOST_DEVICE constexpr int larger(int a, int b) { return a < b ? b : a; }

template <class Int>
HF_HOST_DEVICE constexpr Int ceil_div(Int value, decltype(+value) divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
HF_HOST_DEVICE constexpr Int round_up(Int value, decltype(+value) multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace hyperfuse
