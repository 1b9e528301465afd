#!/bin/sh
# clang-tidy on every C++ and CUDA file that is built. Usage: tidy.sh <build folder> <jobs>
set -eu
build=$1
jobs=$2
status=0

run-clang-tidy.py -quiet -hide-progress -j "$jobs" -p "$build" "^$PWD/(bindings|src|tests)/.*[.]cpp$" || status=1

clang-tidy --quiet examples/cpp/main.cpp -- -std=c++20 -Iinclude || status=1
clang-tidy --quiet examples/recommend/replay.cpp -- -std=c++20 \
  -isystem "$(python -c 'import torch; print(*torch.__path__)')/include" || status=1

if grep -q '\.cu"' "$build/compile_commands.json"; then
  # nvcc's flags mean nothing to clang, so CUDA files get their own. CUB's launches need the version.
  toolkit=$(sed -n 's/^HYPERFUSE_CUDA_ROOT:INTERNAL=//p' "$build/CMakeCache.txt")
  find src -name '*.cu' | xargs -P "$jobs" -I {} clang-tidy --quiet {} -- \
    -x cuda --cuda-path="$toolkit" --cuda-device-only --cuda-gpu-arch=sm_90a -nocudalib \
    -Wno-unknown-cuda-version -Xclang -target-sdk-version=13.0 \
    -std=c++20 -Iinclude -Isrc -isystem "$toolkit/include/cccl" \
    -DHYPERFUSE_CUDA=1 -DHYPERFUSE_SM90=1 -DHYPERFUSE_SIMD=1 || status=1
fi
exit $status
