# Adds the GPU back ends to the `hyperfuse` target.
find_package(CUDAToolkit REQUIRED)
set(HYPERFUSE_CUDA_ROOT ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT} CACHE INTERNAL "For tools/tidy.sh")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# No contraction: a formula must give the same bits in every kernel that inlines it.
set(kernel_options -fmad=false -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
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
add_kernels(hyperfuse_cuda
  "arch=compute_80,code=sm_80;arch=compute_90,code=sm_90;arch=compute_90,code=compute_90"
  src/gpu/exact_sums.cu
  src/gpu/gather.cu
  src/gpu/sum_parts.cu
  src/hstu/cuda/backward.cu
  src/hstu/cuda/bias_backward.cu
  src/hstu/cuda/forward.cu
  src/hstu/sweep/padded_copy.cu
  src/hstu/sweep/relative_tables.cu
  src/hstu/sweep/schedule.cu
  src/hstu/sweep/slices.cu
  src/hstu/time_bias/lookup.cu
  src/hstu/time_bias/sums.cu
  src/mhc/cuda/fan.cu
  src/mhc/cuda/grad_bands.cu
  src/mhc/cuda/grad_coefficients.cu
  src/mhc/cuda/grad_gate.cu
  src/mhc/cuda/grad_streams.cu
  src/mhc/cuda/mix.cu
  src/mhc/cuda/mix_backward.cu
  src/mhc/cuda/normalise.cu
  src/mhc/cuda/project.cu
  src/mhc/cuda/sinkhorn.cu
  src/mhc/cuda/step.cu)
add_kernels(hyperfuse_sm90
  "arch=compute_90a,code=sm_90a"
  src/hstu/sm90/dense.cu
  src/hstu/sm90/plain.cu
  src/hstu/sm90/relative.cu
  src/mhc/sm90/step.cu)

option(HYPERFUSE_RACECHECK "Barriers that compute-sanitizer's racecheck can follow; slower" OFF)
if(HYPERFUSE_RACECHECK)
  target_compile_definitions(hyperfuse_sm90 PRIVATE HYPERFUSE_RACECHECK)
endif()

target_sources(hyperfuse PRIVATE src/gpu/runtime.cpp src/gpu/tensor_map.cpp
  src/hstu/sm90/sweeps.cpp src/hstu/sweep/sweep.cpp src/mhc/cuda/step_backward.cpp)
target_link_libraries(hyperfuse PRIVATE CUDA::cudart_static)
