// The AVX2 operations that the compiler's vector operators lack.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "simd/isa/target.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::avx2 {

inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));

HF_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
HF_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// If either is NaN, these give `b`.
HF_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
HF_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

// NOLINTNEXTLINE(misc-const-correctness): the assembly may write.
HF_INLINE void keep_in_register(Floats& values) { asm("" : "+v"(values)); }

// Returns the low halves of the 64-bit products.
HF_INLINE Words multiply_wide(Words values, std::uint32_t factor, Words& high) {
  const auto bits = reinterpret_cast<__m256i>(values);
  const __m256i factors = _mm256_set1_epi64x(factor);
  const __m256i even = _mm256_mul_epu32(bits, factors);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(bits, 32), factors);
  high = reinterpret_cast<Words>(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA));
  return reinterpret_cast<Words>(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xAA));
}

HF_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7}; }

HF_INLINE float sum_of_lanes(Floats values) {
  __m128 sums = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  sums += _mm_movehl_ps(sums, sums);
  return sums[0] + sums[1];
}

HF_INLINE Doubles sum_of_halves(Floats values) {
  return _mm256_cvtps_pd(_mm256_castps256_ps128(values)) +
         _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
}

// a0 b0 a1 b1 and so on, over the two.
HF_INLINE void interleave(Floats a, Floats b, Floats& first, Floats& second) {
  const __m256 low = _mm256_unpacklo_ps(a, b);
  const __m256 high = _mm256_unpackhi_ps(a, b);
  first = _mm256_permute2f128_ps(low, high, 0x20);
  second = _mm256_permute2f128_ps(low, high, 0x31);
}

HF_INLINE Floats permute(Floats values, Ints lanes) {
  return _mm256_permutevar8x32_ps(values, reinterpret_cast<__m256i>(lanes));
}

HF_INLINE Floats gather(const float* table, Ints index) {
  return _mm256_i32gather_ps(table, reinterpret_cast<__m256i>(index), 4);
}

// A bit for each lane.
HF_INLINE unsigned equal_lanes(Ints a, Ints b) {
  return _mm256_movemask_ps(reinterpret_cast<__m256>(a == b));
}

HF_INLINE Floats zero_unless(unsigned lanes, Floats values) {
  return (Words{1, 2, 4, 8, 16, 32, 64, 128} & lanes) != 0 ? values : Floats{};
}

// The other lanes are zero, and their memory is not touched.
HF_INLINE Floats load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(lane_numbers() < count));
}

// 16-bit values, each in a lane's low half.
HF_INLINE Words load_halves(const void* from) {
  return reinterpret_cast<Words>(
      _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

HF_INLINE void store_halves(void* to, Words first, Words second) {
  const __m256i packed =
      _mm256_packus_epi32(reinterpret_cast<__m256i>(first), reinterpret_cast<__m256i>(second));
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0xD8));
}

HF_INLINE Floats load_fp16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

HF_INLINE void store_fp16(void* to, Floats values) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace hyperfuse::simd::avx2
HF_TARGET_END
