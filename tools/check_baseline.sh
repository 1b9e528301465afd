#!/bin/sh
# Proves that the library needs no instruction that a processor lacks. Usage: check_baseline.sh <build>
set -eu
tests=$1/tests/cpp/core_tests

# Instructions that start with v are AVX's. Each must be in a function named for its instruction set.
objdump -dC --no-show-raw-insn "$tests" | awk '
  /^[0-9a-f]+ <.*>:$/ { name = $0; next }
  $2 ~ /^v/ { ++seen }
  ($2 ~ /^v/ && name !~ /simd::avx/) || (/%(zmm|tmm|k[0-7])/ && name !~ /simd::avx512/) { stray[name] }
  END { for (name in stray) { print "stray vector code in " name; failed = 1 }; exit failed || !seen }'

# The emulator ends a program that uses more than its processor has: SSE2, then AVX2.
for processor in qemu64 Haswell; do
  qemu-x86_64 -cpu $processor "$tests" --gtest_brief=1 \
    --gtest_filter='Pre.*:Post.*:Attention.*:*Simd.*:*Backends.*/0' 2>/dev/null
done
