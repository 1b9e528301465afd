// The NEON operations that the compiler's vector operators lack. avx2.hpp describes each.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

#include "simd/isa/target.hpp"

namespace hyperfuse::simd::neon {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

using Floats = float32x4_t;
using Ints = int32x4_t;
using Words = uint32x4_t;
using Doubles = float64x2_t;

HF_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
HF_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// NEON's own treat NaN otherwise.
HF_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
HF_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

// NOLINTNEXTLINE(misc-const-correctness): the assembly may write.
HF_INLINE void keep_in_register(Floats& values) { asm("" : "+w"(values)); }

HF_INLINE Words multiply_wide(Words values, std::uint32_t factor, Words& high) {
  high = vuzp2q_u32(vreinterpretq_u32_u64(vmull_n_u32(vget_low_u32(values), factor)),
                    vreinterpretq_u32_u64(vmull_high_n_u32(values, factor)));
  return values * factor;
}

HF_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3}; }

HF_INLINE float sum_of_lanes(Floats values) { return vaddvq_f32(values); }

HF_INLINE Doubles sum_of_halves(Floats values) {
  return vcvt_f64_f32(vget_low_f32(values)) + vcvt_high_f64_f32(values);
}

HF_INLINE void interleave(Floats a, Floats b, Floats& first, Floats& second) {
  first = vzip1q_f32(a, b);
  second = vzip2q_f32(a, b);
}

HF_INLINE Floats permute(Floats values, Ints lanes) {
  const Words bytes = vreinterpretq_u32_s32(lanes) * 0x04040404U + 0x03020100U;
  return vreinterpretq_f32_u8(
      vqtbl1q_u8(vreinterpretq_u8_f32(values), vreinterpretq_u8_u32(bytes)));
}

HF_INLINE Floats gather(const float* table, Ints index) {
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

HF_INLINE unsigned equal_lanes(Ints a, Ints b) {
  return vaddvq_u32(vceqq_s32(a, b) & Words{1, 2, 4, 8});
}

HF_INLINE Floats zero_unless(unsigned lanes, Floats values) {
  return (Words{1, 2, 4, 8} & lanes) != 0 ? values : Floats{};
}

HF_INLINE Floats load_first(const float* from, int count) {
  Floats values{};
  std::memcpy(&values, from, count * sizeof(float));
  return values;
}

HF_INLINE uint16x4_t load_four_halves(const void* from) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const std::uint8_t*>(from)));
}

HF_INLINE Words load_halves(const void* from) { return vmovl_u16(load_four_halves(from)); }

HF_INLINE void store_halves(void* to, Words first, Words second) {
  const uint16x8_t halves = vuzp1q_u16(vreinterpretq_u16_u32(first), vreinterpretq_u16_u32(second));
  std::memcpy(to, &halves, sizeof(halves));
}

HF_INLINE Floats load_fp16(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_four_halves(from)));
}

HF_INLINE void store_fp16(void* to, Floats values) {
  const float16x4_t halves = vcvt_f16_f32(values);
  std::memcpy(to, &halves, sizeof(halves));
}

}  // namespace hyperfuse::simd::neon
