# `--compress-mode`, sm_100 and sm_120 came with CUDA 12.8.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "nvcc: expected version 12.8 or later, got ${CMAKE_CUDA_COMPILER_VERSION}. "
    "Name a newer one in CUDACXX, or build for the CPU alone with CMAKE_ARGS=-DHYPERFUSE_CUDA=OFF")
endif()
