// Vectors of fp32 for each instruction set: loads and stores of each type, and functions.
#pragma once

#ifdef __aarch64__
#include "simd/isa/neon.hpp"
#elif HYPERFUSE_AVX512
#include "simd/isa/avx512.hpp"
#else
#include "simd/isa/avx2.hpp"
#endif

#include <cstring>
#include <numbers>

#include "core/dtype.hpp"
#include "simd/kernels.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {

inline constexpr unsigned kAllLanes = (1U << kLanes) - 1;
// 16-bit values are stored a whole register at a time.
inline constexpr int kPair = 2 * kLanes;
static_assert(kPadding % kPair == 0);

template <class Vector>
HF_INLINE Vector load_bytes(const void* from) {
  Vector values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

HF_INLINE void store_bytes(void* to, auto values) { std::memcpy(to, &values, sizeof(values)); }

HF_INLINE Floats load(const float* from) { return load_bytes<Floats>(from); }
HF_INLINE Floats load(const Float16* from) { return load_fp16(from); }
HF_INLINE Floats load(const BFloat16* from) {
  return reinterpret_cast<Floats>(load_halves(from) << 16U);
}

HF_INLINE void store(float* to, Floats values) { store_bytes(to, values); }

HF_INLINE void store(float* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}

HF_INLINE void store(Float16* to, Floats first, Floats second) {
  store_fp16(to, first);
  store_fp16(to + kLanes, second);
}

// The high half is the nearest bf16. A NaN's low half could carry into the sign.
HF_INLINE Words carry_to_bf16(Floats values) {
  const auto bits = reinterpret_cast<Words>(values);
  return bits + 0x7FFFU + (bits >> 16U & 1U);
}

HF_INLINE Words nearest_bf16(Floats values) {
  // NOLINTNEXTLINE(misc-redundant-expression)
  return (values == values ? carry_to_bf16(values) : reinterpret_cast<Words>(values)) >> 16U;
}

HF_INLINE void store(BFloat16* to, Floats first, Floats second) {
  store_halves(to, nearest_bf16(first), nearest_bf16(second));
}

// Reads and writes two full vectors.
struct Whole {
  template <class T>
  HF_INLINE void read(const T* from, Floats& first, Floats& second) const {
    first = load(from);
    second = load(from + kLanes);
  }

  template <class T>
  HF_INLINE void write(T* to, Floats first, Floats second) const {
    store(to, first, second);
  }
};

// The same for a row's last few values. The rest read as zero.
struct Partial {
  int count;

  template <class T>
  HF_INLINE void read(const T* from, Floats& first, Floats& second) const {
    T padded[kPair] = {};
    std::memcpy(padded, from, count * sizeof(T));
    Whole().read(padded, first, second);
  }

  template <class T>
  HF_INLINE void write(T* to, Floats first, Floats second) const {
    T padded[kPair];
    store(padded, first, second);
    std::memcpy(to, padded, count * sizeof(T));
  }
};

// Like Whole for bf16, in 40% fewer instructions: the two vectors are the even and the odd columns.
// Any NaN that is written must have come from bf16 or from arithmetic.
struct Alternate {
  static constexpr unsigned kHighHalf = 0xFFFF0000U;

  static HF_INLINE void read(const BFloat16* from, Floats& even, Floats& odd) {
    even = reinterpret_cast<Floats>(load_bytes<Words>(from) << 16U);
    odd = reinterpret_cast<Floats>(load_bytes<Words>(from) & kHighHalf);
  }

  static HF_INLINE void write(BFloat16* to, Floats even, Floats odd) {
    store_bytes(to, carry_to_bf16(even) >> 16U | (carry_to_bf16(odd) & kHighHalf));
  }
};

// Calls body(column, an Access or at the end a Partial) along a row.
template <class Access = Whole, class Body>
HF_INLINE void for_each_pair(std::int64_t width, Body body) {
  std::int64_t column = 0;
  for (; column + kPair <= width; column += kPair) body(column, Access());
  if (column < width) body(column, Partial{static_cast<int>(width - column)});
}

// Calls body<T>() with the type of a `dtype` that has vectors.
template <class Body>
HF_INLINE void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::bfloat16:
      return body.template operator()<BFloat16>();
    case DType::float16:
      return body.template operator()<Float16>();
    case DType::float32:
      return body.template operator()<float>();
    case DType::float64:
    case DType::int32:
    case DType::int64:
    case DType::boolean:
    case DType::float8_e4m3fn:
      break;
  }
  unexpected_dtype(dtype);
}

// Calls body<kCount>() with the lesser of `count` and kMost.
template <int kMost, class Body>
HF_INLINE void with_count(std::int64_t count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

// Each round of interleaving rotates the bits of (row, column) by one.
HF_INLINE void transpose(Floats (&rows)[kLanes]) {
  HF_EACH
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    Floats next[kLanes];
    HF_EACH
    for (int i = 0; i < kLanes / 2; ++i) {
      interleave(rows[i], rows[i + kLanes / 2], next[2 * i], next[2 * i + 1]);
    }
    HF_EACH
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

HF_INLINE Floats reciprocal(Floats x) { return 1 / x; }

// Within 2e-7, but 0 below 2^-126.5 and infinite above 2^127.5.
HF_INLINE Floats exp(Floats x) {
  const Floats power = min(splat(128), max(splat(-127), x * std::numbers::log2e_v<float>));
  // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Floats rounded = power + kRounder;
  const Floats fraction = power - (rounded - kRounder);
  Floats sum = splat(1.3264727e-3F);
  HF_EACH
  // NOLINTNEXTLINE(modernize-use-std-numbers): a minimax fit of 2^fraction.
  for (const float term : {9.6715126e-3F, 5.5507337e-2F, 0.24022242F, 0.69314698F, 1.0F}) {
    sum = multiply_add(sum, fraction, splat(term));
  }
  return sum * reinterpret_cast<Floats>(reinterpret_cast<Words>(rounded) << 23U);
}

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
