# Adds the CPU's SIMD kernels to the `hyperfuse` target. They get no -m flag: see isa/target.hpp.

# add_simd_kernels(<target> <1 for AVX-512> <sources>...)
function(add_simd_kernels target is_avx512)
  add_library(${target} OBJECT ${ARGN})
  target_compile_definitions(${target} PRIVATE HYPERFUSE_AVX512=${is_avx512})
  # No contraction: a sum must have the same bits in a tile of any shape.
  target_compile_options(${target} PRIVATE -ffp-contract=off)
  target_link_libraries(${target} PRIVATE hyperfuse_internal)
  target_sources(hyperfuse PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_simd_kernels(hyperfuse_neon 0 ${simd_sources})
else()
  add_simd_kernels(hyperfuse_avx2 0 ${simd_sources})
  add_simd_kernels(hyperfuse_avx512 1 ${simd_sources} ${amx_sources})
endif()
