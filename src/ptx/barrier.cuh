// Barriers, clusters and register budgets (sm_90). Shared memory is named by 32-bit addresses.
#pragma once

#include <cstdint>

#include "ptx/random_delay.cuh"

// NOLINTBEGIN(readability-make-member-function-const): the assembly writes.
namespace hyperfuse::ptx {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// The address, in the cluster's block `rank`, of what is at `address` in this block.
__device__ __forceinline__ std::uint32_t map_to_block(int rank, std::uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// racecheck does not see that one lane's arrival after __syncwarp stands for the warp. In a build
// for it, every lane arrives.
#ifdef HYPERFUSE_RACECHECK
inline constexpr int kWarpArrivals = 32;
#else
inline constexpr int kWarpArrivals = 1;
#endif

// An mbarrier. A phase ends when all its arrivals and all the bytes it expects have come.
class Barrier {
 public:
  __device__ __forceinline__ std::uint32_t address() const { return shared_address(&state_); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Synchronises the warp, then arrives kWarpArrivals times.
  __device__ __forceinline__ void arrive_for_warp() {
    __syncwarp();
    if (kWarpArrivals > 1 || threadIdx.x % 32 == 0) arrive();
    random_delay();
  }

  // The same on this barrier of each of the cluster's blocks.
  template <int kBlocks>
  __device__ __forceinline__ void arrive_in_cluster_for_warp() {
    const auto arrive_in = [&](int rank) {
      asm volatile(
          "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_block(rank, address()))
          : "memory");
    };
    __syncwarp();
    if constexpr (kWarpArrivals > 1) {
      for (int rank = 0; rank < kBlocks; ++rank) arrive_in(rank);
    } else if (threadIdx.x % 32 < kBlocks) {
      arrive_in(static_cast<int>(threadIdx.x % 32));
    }
    random_delay();
  }

  __device__ __forceinline__ void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ void arrive_and_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of phase number `phase`, of which only the parity counts. Phase -1 has
  // always ended.
  __device__ __forceinline__ void wait(int phase) const {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
    random_delay();
  }

 private:
  std::uint64_t state_;
};

template <int kCount>
__device__ __forceinline__ void init_all(Barrier (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) barriers[i].init(arrivals);
}

// Makes initialised barriers visible to TMA and to the cluster.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's shared-memory stores before later TMA or wgmma operations.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier for some of a block's warps. Number 0 is __syncthreads.
__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  random_delay();
}

// Counts towards that barrier without waiting.
__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
  random_delay();
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  random_delay();
}

__device__ __forceinline__ int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// Stores a float or a float4 into the shared memory of the cluster's block `rank`, and counts
// the bytes on its barrier. `target` and `barrier` are the corresponding objects in this block.
template <class Value>
__device__ __forceinline__ void store_remote(int rank, float* target, Value value,
                                             Barrier& barrier) {
  const std::uint32_t to = map_to_block(rank, shared_address(target));
  const std::uint32_t counter = map_to_block(rank, barrier.address());
#define HF_ST_ASYNC(type, operands, ...)                                          \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type \
               " [%0], " operands ", [%1];" ::"r"(to),                            \
               "r"(counter), __VA_ARGS__                                          \
               : "memory")
  if constexpr (sizeof(Value) == sizeof(float4)) {
    HF_ST_ASYNC("v4.f32", "{%2, %3, %4, %5}", "f"(value.x), "f"(value.y), "f"(value.z),
                "f"(value.w));
  } else {
    HF_ST_ASYNC("f32", "%2", "f"(value));
  }
#undef HF_ST_ASYNC
}

// True in one lane of a converged warp. Unlike a test of the lane index, it lets the compiler issue
// TMA instructions from uniform registers, with no loop over lanes.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected;
  asm volatile(
      "{\n"
      ".reg .pred elected;\n"
      "elect.sync _|elected, 0xFFFFFFFF;\n"
      "selp.u32 %0, 1, 0, elected;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

// Every thread of a warpgroup calls one of these together.
template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace hyperfuse::ptx
// NOLINTEND(readability-make-member-function-const)
