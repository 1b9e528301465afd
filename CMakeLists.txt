cmake_minimum_required(VERSION 3.26)
project(hyperfuse VERSION 0.1.0 LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(nvcc_found ON)
else()
  set(nvcc_found OFF)
endif()
option(HYPERFUSE_CUDA "Build the cuda and sm90 back ends" ${nvcc_found})
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(on_x86_linux ON)
else()
  set(on_x86_linux OFF)
endif()
option(HYPERFUSE_SIMD "Build the avx2 and avx512 back ends" ${on_x86_linux})
option(HYPERFUSE_TORCH "Build the PyTorch binding" OFF)
option(HYPERFUSE_TESTS "Build the C++ tests" OFF)
option(HYPERFUSE_STRICT "Treat warnings and register spills as errors" OFF)
option(HYPERFUSE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(HYPERFUSE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
set(CMAKE_COMPILE_WARNING_AS_ERROR ${HYPERFUSE_STRICT})

if(HYPERFUSE_CUDA)
  enable_language(CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # cmake/cuda.cmake names them for each group of kernels.
endif()

# What every part of the library and its tests compile with.
add_library(hyperfuse_internal INTERFACE)
target_include_directories(hyperfuse_internal INTERFACE include src)
target_compile_definitions(hyperfuse_internal INTERFACE
  HYPERFUSE_CUDA=$<BOOL:${HYPERFUSE_CUDA}> HYPERFUSE_SIMD=$<BOOL:${HYPERFUSE_SIMD}>)
target_compile_options(hyperfuse_internal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

add_library(hyperfuse STATIC
  src/core/backend.cpp
  src/core/call.cpp
  src/core/check.cpp
  src/core/gather.cpp
  src/core/host_values.cpp
  src/core/parallel.cpp
  src/core/thread_pool.cpp
  src/core/workspace.cpp
  src/hstu/arguments.cpp
  src/hstu/attention.cpp
  src/hstu/batch.cpp
  src/hstu/buckets.cpp
  src/hstu/cpu/backward.cpp
  src/hstu/cpu/bias_backward.cpp
  src/hstu/cpu/forward.cpp
  src/hstu/cpu/relative.cpp
  src/hstu/cpu/tasks.cpp
  src/hstu/cpu/tiles.cpp
  src/hstu/reference.cpp
  src/hstu/time_bias/cpu.cpp
  src/hstu/time_bias/plan.cpp
  src/hstu/time_bias/reference.cpp
  src/mhc/arguments.cpp
  src/mhc/cpu/adjoints.cpp
  src/mhc/cpu/fan.cpp
  src/mhc/cpu/mix.cpp
  src/mhc/cpu/sinkhorn.cpp
  src/mhc/cpu/step.cpp
  src/mhc/cpu/step_backward.cpp
  src/mhc/plan_fan.cpp
  src/mhc/plan_post.cpp
  src/mhc/plan_sinkhorn.cpp
  src/mhc/plan_step.cpp
  src/mhc/reference/fan.cpp
  src/mhc/reference/mix.cpp
  src/mhc/reference/sinkhorn.cpp
  src/mhc/reference/step.cpp
  src/mhc/reference/step_backward.cpp
  src/operators.cpp
  src/simd/machine.cpp)
add_library(hyperfuse::hyperfuse ALIAS hyperfuse)
target_include_directories(hyperfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(hyperfuse PUBLIC cxx_std_20)
find_package(Threads REQUIRED)
target_link_libraries(hyperfuse PRIVATE $<BUILD_LOCAL_INTERFACE:hyperfuse_internal> Threads::Threads)

if(HYPERFUSE_SIMD)
  include(cmake/simd.cmake)
endif()

if(HYPERFUSE_CUDA)
  include(cmake/cuda.cmake)
else()
  message(STATUS "hyperfuse: no CUDA, so only the CPU back ends are built")
endif()
include(cmake/install.cmake)
if(HYPERFUSE_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(HYPERFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/releases)
endif()
