// Device element types, and vectorised loads and stores of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.hpp"
#include "core/portable.hpp"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace hyperfuse::gpu {

using bf16 = __nv_bfloat16;
using fp16 = __half;

// These call body<T>() with the device type of `dtype`.
template <class Body>
void with_16_bit_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::bfloat16:
      return body.template operator()<bf16>();
    case DType::float16:
      return body.template operator()<fp16>();
    case DType::float32:
    case DType::float64:
    case DType::int32:
    case DType::int64:
    case DType::boolean:
    case DType::float8_e4m3fn:
      break;
  }
  unexpected_dtype(dtype);
}

template <class Body>
void with_device_type(DType dtype, Body body) {
  if (dtype == DType::float32) return body.template operator()<float>();
  return with_16_bit_type(dtype, body);
}

// The same in a kernel, which cannot throw for another type: its launcher has ruled those out.
template <bool kMayBeBool, class Body>
HF_DEVICE void with_entry_type(DType dtype, Body body) {
  if constexpr (kMayBeBool) {
    if (dtype == DType::boolean) return body.template operator()<std::uint8_t>();
  }
  if (dtype == DType::bfloat16) return body.template operator()<bf16>();
  if (dtype == DType::float16) return body.template operator()<fp16>();
  body.template operator()<float>();
}

// Rounds two values into one register, `low` at the lower address.
template <class T>
HF_DEVICE std::uint32_t pack(float low, float high) {
  return std::is_same_v<T, bf16> ? ptx::pack_bf16(low, high) : ptx::pack_fp16(low, high);
}

template <class T>
HF_DEVICE float unpack(std::uint32_t word, int half) {
  if constexpr (std::is_same_v<T, bf16>) {
    return __uint_as_float(half == 0 ? word << 16U : word & 0xFFFF0000U);
  } else {
    return __half2float(__ushort_as_half(half == 0 ? word : word >> 16U));
  }
}

// Two floats, each split into a high and a low 16-bit value. In bf16 that keeps 16 significant
// bits.
struct alignas(8) SplitPair {
  std::uint32_t high, low;
};

template <class T = bf16>
HF_DEVICE SplitPair split(float first, float second) {
  const std::uint32_t high = pack<T>(first, second);
  return {high, pack<T>(first - unpack<T>(high, 0), second - unpack<T>(high, 1))};
}

// `kCount` elements, kept as registers hold them and read as floats.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < kAlignment ? sizeof(T) * kCount : kAlignment) Vector {
  static constexpr int kWords = kCount * sizeof(T) / 4;

  std::uint32_t words[kWords];

  HF_DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return unpack<T>(words[i / 2], i % 2);
    }
  }

  static HF_DEVICE Vector rounded(const float (&values)[kCount]) {
    Vector result;
    HF_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        result.words[i] = __float_as_uint(values[i]);
      } else {
        result.words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return result;
  }
};

// For rows whose length leaves them unaligned.
template <class T>
struct Vector<T, 1> {
  T value;

  HF_DEVICE float operator[](int /*i*/) const { return static_cast<float>(value); }
  static HF_DEVICE Vector rounded(const float (&values)[1]) { return {static_cast<T>(values[0])}; }
};

// The elements in the widest load.
template <class T>
inline constexpr int kFullVector = kAlignment / sizeof(T);

template <int kCount, class T>
HF_DEVICE Vector<T, kCount> load(const T* address) {
  return *reinterpret_cast<const Vector<T, kCount>*>(address);
}

// Returns zeros if `condition` is false.
template <int kCount, class T>
HF_DEVICE Vector<T, kCount> load_if(bool condition, const T* address) {
  return condition ? load<kCount>(address) : Vector<T, kCount>{};
}

// Predicated global store. In C++ the compiler may split the store of a struct, and may branch
// around all the arithmetic that feeds it.
template <int kCount, class T>
HF_DEVICE void store_if(bool condition, T* address, const Vector<T, kCount>& vector) {
  if constexpr (sizeof(vector) == sizeof(uint4)) {
    ptx::store_if(condition, address, vector.words);
  } else if (condition) {
    *reinterpret_cast<Vector<T, kCount>*>(address) = vector;
  }
}

template <int kCount, class T>
HF_DEVICE void store(T* address, const Vector<T, kCount>& vector) {
  store_if(true, address, vector);
}

// Fills an array by loads of `kRun` floats.
template <int kRun, int kCount>
HF_DEVICE void load_floats(float (&values)[kCount], const float* address) {
  HF_UNROLL
  for (int first = 0; first < kCount; first += kRun) {
    const Vector<float, kRun> run = load<kRun>(address + first);
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) values[first + i] = run[i];
  }
}

template <class T, int kCount>
HF_DEVICE void add_products(float& sum, const Vector<T, kCount>& a, const auto& b) {
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) sum = fmaf(a[i], b[i], sum);
}

// Calls body<T, kCount>() with the longest vector that divides rows of `width` elements.
template <class Body>
void with_vector_type(DType dtype, std::int64_t width, Body body) {
  with_device_type(dtype, [&]<class T>() {
    if (width % kFullVector<T> == 0) return body.template operator()<T, kFullVector<T>>();
    return body.template operator()<T, 1>();
  });
}

}  // namespace hyperfuse::gpu
