// TMA (cp.async.bulk). One thread issues each copy.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ptx/barrier.cuh"

// NOLINTBEGIN(misc-const-correctness): the assembly writes.
namespace hyperfuse::ptx {

// `bytes` and both addresses are multiples of 16.
__device__ __forceinline__ void bulk_load(void* target, const void* source, int bytes,
                                          Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void bulk_store(void* target, const void* source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// The barrier counts the whole tile's bytes, zero fill included.
__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map, const int (&at)[5],
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address())
      : "memory");
}

// To the same place and barrier in each of the cluster's blocks that has a bit in `blocks`.
__device__ __forceinline__ void tma_load_multicast(void* target, const CUtensorMap& map,
                                                   const int (&at)[5], Barrier& barrier,
                                                   std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(
          shared_address(target)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address()),
      "h"(blocks)
      : "memory");
}

__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, const int (&at)[5],
                                          const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          "l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(source))
      : "memory");
}

__device__ __forceinline__ void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but `kPending` of this thread's groups of stores have read their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace hyperfuse::ptx
// NOLINTEND(misc-const-correctness)
