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
option(HYPERFUSE_TORCH "Build the PyTorch binding" OFF)
option(HYPERFUSE_TESTS "Build the C++ tests" OFF)
option(HYPERFUSE_STRICT "Treat warnings and register spills as errors" OFF)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${HYPERFUSE_STRICT})

if(HYPERFUSE_CUDA)
  enable_language(CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # cmake/cuda.cmake names them for each group of kernels.
endif()

# What every part of the library and its tests compile with.
add_library(hyperfuse_internal INTERFACE)
target_include_directories(hyperfuse_internal INTERFACE include src)
target_compile_definitions(hyperfuse_internal INTERFACE HYPERFUSE_CUDA=$<BOOL:${HYPERFUSE_CUDA}>)
target_compile_options(hyperfuse_internal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

add_library(hyperfuse STATIC
  src/core/backend.cpp
  src/core/call.cpp
  src/core/check.cpp
  src/core/gather.cpp
  src/core/host_values.cpp
  src/core/workspace.cpp
  src/hstu/arguments.cpp
  src/hstu/attention.cpp
  src/hstu/batch.cpp
  src/hstu/buckets.cpp
  src/hstu/reference.cpp
  src/hstu/time_bias/plan.cpp
  src/hstu/time_bias/reference.cpp
  src/mhc/arguments.cpp
  src/mhc/plan_fan.cpp
  src/mhc/plan_post.cpp
  src/mhc/plan_sinkhorn.cpp
  src/mhc/plan_step.cpp
  src/mhc/reference/fan.cpp
  src/mhc/reference/mix.cpp
  src/mhc/reference/sinkhorn.cpp
  src/mhc/reference/step.cpp
  src/mhc/reference/step_backward.cpp
  src/operators.cpp)
add_library(hyperfuse::hyperfuse ALIAS hyperfuse)
target_include_directories(hyperfuse PUBLIC include)
target_compile_features(hyperfuse PUBLIC cxx_std_20)
target_link_libraries(hyperfuse PRIVATE hyperfuse_internal)

if(HYPERFUSE_CUDA)
  include(cmake/cuda.cmake)
else()
  message(STATUS "hyperfuse: no CUDA, so only the CPU back end is built")
endif()
if(HYPERFUSE_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(HYPERFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
