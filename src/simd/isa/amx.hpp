// AMX's instructions. A tile register has 16 rows of 64 bytes. They are assembly because GCC's
// intrinsics do not tell the compiler what memory they touch.
#pragma once

#include <cstdint>

namespace hyperfuse::simd::amx {

inline constexpr int kRows = 16;
inline constexpr int kDepth = 32;  // The bf16 values that one product sums over.

inline void configure() {
  struct alignas(64) Configuration {
    std::uint8_t palette[16] = {1};
    std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    std::uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows};
  };
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" ::"m"(kConfiguration));
}

inline void release() { asm volatile("tilerelease" ::); }

template <int kTile>
void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

// `pitch` is in elements.
template <int kTile, class T>
void load(const T* from, std::int64_t pitch) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(pitch * sizeof(T))
               : "memory");
}

template <int kTile>
void store(float* to, std::int64_t pitch) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c0, (%1,%2,4)" ::"i"(kTile), "r"(to), "r"(pitch) : "memory");
}

// sums += left right. Each row of `right` holds two of the matrix's rows, interleaved.
template <int kSums, int kLeft, int kRight>
void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace hyperfuse::simd::amx
