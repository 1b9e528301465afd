// The functions of avx2.hpp, for AVX-512.
#pragma once

// GCC 12 warns of the values that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "simd/isa/target.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::avx512 {

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));
using Words = std::uint32_t __attribute__((vector_size(64)));
using Doubles = double __attribute__((vector_size(64)));

HF_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
HF_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HF_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
HF_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }

// NOLINTNEXTLINE(misc-const-correctness): the assembly may write.
HF_INLINE void keep_in_register(Floats& values) { asm("" : "+v"(values)); }
HF_INLINE Words multiply_wide(Words values, std::uint32_t factor, Words& high) {
  const auto bits = reinterpret_cast<__m512i>(values);
  const __m512i factors = _mm512_set1_epi64(factor);
  const __m512i even = _mm512_mul_epu32(bits, factors);
  const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(bits, 32), factors);
  high = reinterpret_cast<Words>(_mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(even, 32), odd));
  return reinterpret_cast<Words>(_mm512_mask_blend_epi32(0xAAAA, even, _mm512_slli_epi64(odd, 32)));
}

HF_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }

HF_INLINE float sum_of_lanes(Floats values) { return _mm512_reduce_add_ps(values); }

HF_INLINE Doubles sum_of_halves(Floats values) {
  return _mm512_cvtps_pd(_mm512_castps512_ps256(values)) +
         _mm512_cvtps_pd(_mm512_extractf32x8_ps(values, 1));
}

HF_INLINE void interleave(Floats a, Floats b, Floats& first, Floats& second) {
  const Ints lanes{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  first = _mm512_permutex2var_ps(a, reinterpret_cast<__m512i>(lanes), b);
  second = _mm512_permutex2var_ps(a, reinterpret_cast<__m512i>(lanes + 8), b);
}

HF_INLINE Floats permute(Floats values, Ints lanes) {
  return _mm512_permutexvar_ps(reinterpret_cast<__m512i>(lanes), values);
}

HF_INLINE Floats gather(const float* table, Ints index) {
  return _mm512_i32gather_ps(reinterpret_cast<__m512i>(index), table, 4);
}

HF_INLINE unsigned equal_lanes(Ints a, Ints b) {
  return _mm512_cmpeq_epi32_mask(reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b));
}

HF_INLINE Floats zero_unless(unsigned lanes, Floats values) {
  return _mm512_maskz_mov_ps(static_cast<__mmask16>(lanes), values);
}

HF_INLINE Floats load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
}

HF_INLINE Words load_halves(const void* from) {
  return reinterpret_cast<Words>(
      _mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
}

HF_INLINE void store_halves(void* to, Words first, Words second) {
  const __m512i packed =
      _mm512_packus_epi32(reinterpret_cast<__m512i>(first), reinterpret_cast<__m512i>(second));
  const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
  _mm512_storeu_si512(to, _mm512_permutexvar_epi64(order, packed));
}

HF_INLINE Floats load_fp16(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

HF_INLINE void store_fp16(void* to, Floats values) {
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace hyperfuse::simd::avx512
HF_TARGET_END
