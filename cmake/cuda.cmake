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

# add_kernels(<target> <nvcc's -gencode values> <sources>...)
function(add_kernels target architectures)
  add_library(${target} OBJECT ${ARGN})
  list(TRANSFORM architectures PREPEND "-gencode=")
  target_compile_options(${target} PRIVATE ${architectures} ${kernel_options})
  target_link_libraries(${target} PRIVATE hyperfuse_internal)
  target_sources(hyperfuse PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

set(HYPERFUSE_CUDA_ARCHITECTURES "80;90;100;120" CACHE STRING
  "The compute capabilities that get machine code, such as 89 or 80;90")
# From Hopper on all start from Hopper's PTX: launches there rely on its `griddepcontrol`.
set(sm80_architectures "arch=compute_90,code=compute_90")
foreach(number IN LISTS HYPERFUSE_CUDA_ARCHITECTURES)
  if(NOT number MATCHES "^[0-9]+$" OR number LESS 80)
    message(FATAL_ERROR "HYPERFUSE_CUDA_ARCHITECTURES: expected numbers from 80 on, such as "
      "80;90, got ${HYPERFUSE_CUDA_ARCHITECTURES}")
  elseif(number LESS 90)
    list(APPEND sm80_architectures "arch=compute_80,code=sm_${number}")
  else()
    list(APPEND sm80_architectures "arch=compute_90,code=sm_${number}")
  endif()
endforeach()
add_kernels(hyperfuse_sm80 "${sm80_architectures}" ${sm80_sources})
add_kernels(hyperfuse_sm90 "arch=compute_90a,code=sm_90a" ${sm90_sources})

option(HYPERFUSE_RACECHECK "Barriers that compute-sanitizer's racecheck can follow; slower" OFF)
if(HYPERFUSE_RACECHECK)
  target_compile_definitions(hyperfuse_sm90 PRIVATE HYPERFUSE_RACECHECK)
endif()

target_sources(hyperfuse PRIVATE ${cuda_host_sources})
target_link_libraries(hyperfuse PRIVATE CUDA::cudart_static)
