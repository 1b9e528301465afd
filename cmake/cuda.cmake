# Adds the GPU back ends to the `hyperfuse` target.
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

# The PTX for later GPUs is Hopper's: launches there rely on its `griddepcontrol`.
file(GLOB sm80_sources CONFIGURE_DEPENDS src/gpu/*.cu src/*/gpu/*.cu src/*/sm80/*.cu)
add_kernels(hyperfuse_sm80
  "arch=compute_80,code=sm_80;arch=compute_90,code=sm_90;arch=compute_90,code=compute_90"
  ${sm80_sources})
file(GLOB sm90_sources CONFIGURE_DEPENDS src/*/sm90/*.cu src/*/sm90/instantiations/*.cu)
add_kernels(hyperfuse_sm90 "arch=compute_90a,code=sm_90a" ${sm90_sources})

option(HYPERFUSE_RACECHECK "Barriers that compute-sanitizer's racecheck can follow; slower" OFF)
if(HYPERFUSE_RACECHECK)
  target_compile_definitions(hyperfuse_sm90 PRIVATE HYPERFUSE_RACECHECK)
endif()

file(GLOB host_sources CONFIGURE_DEPENDS src/gpu/*.cpp src/*/gpu/*.cpp src/*/sm[89]0/*.cpp)
target_sources(hyperfuse PRIVATE ${host_sources})
target_link_libraries(hyperfuse PRIVATE CUDA::cudart_static)
