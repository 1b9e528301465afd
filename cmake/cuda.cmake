# Adds the GPU back ends to the `hyperfuse` target.
include(cmake/check_nvcc.cmake)
find_package(CUDAToolkit REQUIRED)
set(HYPERFUSE_CUDA_ROOT ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT} CACHE INTERNAL "For tools/tidy.sh")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# No contraction: a formula must give the same bits in every kernel that inlines it.
set(kernel_options -fmad=false --expt-relaxed-constexpr -Xcompiler=-Wswitch
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  --compress-mode=size -Xfatbin=-compress-all)

option(HYPERFUSE_RACECHECK "For finding races: random delays, and barriers that racecheck follows" OFF)
if(HYPERFUSE_RACECHECK)
  list(APPEND kernel_options -DHYPERFUSE_RACECHECK)
endif()

# add_kernels(<target> <nvcc's -gencode values> <sources>...)
function(add_kernels target codes)
  add_library(${target} OBJECT ${ARGN})
  list(TRANSFORM codes PREPEND "-gencode=")
  target_compile_options(${target} PRIVATE ${codes} ${kernel_options})
  target_link_libraries(${target} PRIVATE hyperfuse_internal)
  target_sources(hyperfuse PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# From Hopper on all start from Hopper's PTX: launches there rely on its `griddepcontrol`. The PTX
# is kept too, for later GPUs. src/core/backend.cpp knows these rules.
foreach(number IN LISTS architectures)
  if(number LESS 90)
    list(APPEND sm80_codes "arch=compute_80,code=sm_${number}")
  else()
    list(APPEND sm80_codes "arch=compute_90,code=compute_90" "arch=compute_90,code=sm_${number}")
  endif()
endforeach()
list(REMOVE_DUPLICATES sm80_codes)
add_kernels(hyperfuse_sm80 "${sm80_codes}" ${sm80_sources})

if(90 IN_LIST architectures)
  add_kernels(hyperfuse_sm90 "arch=compute_90a,code=sm_90a" ${sm90_sources})
endif()

target_sources(hyperfuse PRIVATE ${cuda_host_sources})
target_link_libraries(hyperfuse PRIVATE CUDA::cudart_static)
