# Decides which GPUs get machine code. It sets `architectures`, and `nvcc_is_useful`.
set(HYPERFUSE_CUDA_ARCHITECTURES all CACHE STRING
  "all, native for this machine's GPUs, or compute capabilities such as 89 or 80;90")

if(HYPERFUSE_CUDA_ARCHITECTURES STREQUAL "all")
  set(architectures 80 90 100 120)
elseif(HYPERFUSE_CUDA_ARCHITECTURES STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE architectures ERROR_QUIET)
  string(REPLACE "\n" ";" architectures "${architectures}")
  list(FILTER architectures INCLUDE REGEX "^([89]|[0-9][0-9])[.][0-9]$")
  list(TRANSFORM architectures REPLACE "[.]" "")
else()
  set(architectures ${HYPERFUSE_CUDA_ARCHITECTURES})
  foreach(number IN LISTS architectures)
    if(NOT number MATCHES "^[0-9]+$" OR number LESS 80)
      message(FATAL_ERROR "HYPERFUSE_CUDA_ARCHITECTURES: expected all, native or numbers from 80 "
        "on, such as 80;90, got ${HYPERFUSE_CUDA_ARCHITECTURES}")
    endif()
  endforeach()
endif()
list(REMOVE_DUPLICATES architectures)

set(nvcc_is_useful OFF)
if(architectures)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc_is_useful ON)
  else()
    unset(CMAKE_CUDA_COMPILER CACHE)  # Look again next time.
  endif()
elseif(HYPERFUSE_CUDA)
  message(FATAL_ERROR "HYPERFUSE_CUDA: expected a GPU to build for, got none of compute capability "
    "8.0 or later. Name one, as in -DHYPERFUSE_CUDA_ARCHITECTURES=90, or all")
endif()
