// The instruction set that this folder is being compiled for.
//
// Only code between HF_TARGET_BEGIN and HF_TARGET_END may use it, and that goes in the namespace
// HF_TARGET. A compiler flag would reach the inline functions of every other header too, and the
// linker might then hand those copies to a processor that cannot run them.
#pragma once

#ifdef __aarch64__
#define HF_TARGET neon
#elif HYPERFUSE_AVX512
#define HF_TARGET avx512
#define HF_FEATURES "avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl"
#else
#define HF_TARGET avx2
#define HF_FEATURES "avx2,fma,f16c"
#endif

#define HF_PRAGMA(text) _Pragma(#text)
#ifdef __aarch64__
// Every such processor has NEON.
#define HF_FEATURES_BEGIN(features)
#define HF_TARGET_END
#elif defined(__clang__)
#define HF_FEATURES_BEGIN(features) \
  HF_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HF_TARGET_END HF_PRAGMA(clang attribute pop)
#else
#define HF_FEATURES_BEGIN(features) HF_PRAGMA(GCC push_options) HF_PRAGMA(GCC target(features))
#define HF_TARGET_END HF_PRAGMA(GCC pop_options)
#endif
#define HF_TARGET_BEGIN HF_FEATURES_BEGIN(HF_FEATURES)

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define HF_EACH HF_PRAGMA(GCC unroll 16)
#define HF_INLINE __attribute__((always_inline)) inline
