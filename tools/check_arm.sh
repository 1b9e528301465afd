#!/bin/sh
# Cross-compiles for aarch64, and runs the C++ tests on an emulator. Usage: check_arm.sh <build> <jobs>
# It needs Debian's g++-aarch64-linux-gnu, googletest and qemu-user.
set -eu
build=$1/aarch64

cmake -S . -B "$build" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
  -DCMAKE_CXX_FLAGS=-Wno-psabi -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest \
  -DHYPERFUSE_CUDA=OFF -DHYPERFUSE_STRICT=ON -DHYPERFUSE_TESTS=ON
cmake --build "$build" --parallel "$2" --target core_tests

# The oldest processor, which has NEON and no more.
qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu "$build/tests/cpp/core_tests" --gtest_brief=1

# The other lint sees only the x86 side.
clang-tidy --quiet src/simd/kernels.cpp src/simd/machine.cpp -- --target=aarch64-linux-gnu \
  -std=c++20 -Iinclude -Isrc -DHYPERFUSE_CUDA=0 -DHYPERFUSE_SM90=0 -DHYPERFUSE_SIMD=1
