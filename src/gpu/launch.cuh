// Every kernel is launched so that it may start while the one before it in the stream drains
// (programmatic dependent launch, from Hopper on), and so must call `pdl_wait` before it touches
// memory that earlier kernels use, and in any case before it ends.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "core/call.hpp"
#include "core/portable.hpp"
#include "gpu/error.hpp"
#include "gpu/runtime.hpp"
#include "ptx/pdl.cuh"
#include "ptx/random_delay.cuh"  // For every kernel's __syncthreads.
#include "ptx/thread_index.cuh"

namespace hyperfuse::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
// What a block can have on every GPU from sm_80 on.
inline constexpr int kPortableSharedBytes = 99 * 1024;

HF_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// The shuffle tells the compiler that the result is warp-uniform.
HF_DEVICE int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

HF_DEVICE bool warp_any(bool holds) { return __any_sync(kAllLanes, holds ? 1 : 0) != 0; }
HF_DEVICE unsigned ballot(bool holds) { return __ballot_sync(kAllLanes, holds ? 1 : 0); }

// The same as `threadIdx.x`, but neither it nor what follows from it is hoisted out of a loop,
// where it would hold a register.
HF_DEVICE unsigned unhoisted_thread_index() { return ptx::read_thread_index(); }

HF_DEVICE int unhoisted_lane_index() {
  return static_cast<int>(unhoisted_thread_index() % kWarpSize);
}

// Keeps ptxas from hoisting loads until it spills. The loop never runs, since Launch's grids are
// 1-D. Each barrier needs its own `number`, or they are merged.
HF_DEVICE void scheduling_barrier(unsigned number) {
  while (gridDim.y == number + 2) __nanosleep(0);
}

// The block size for `items` threads of work: whole warps, at most `most`.
inline int threads_for(std::int64_t items, int most) {
  return items < most ? round_up(static_cast<int>(items), kWarpSize) : most;
}

struct Launch {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 0;       // 0 launches without clusters.
  bool is_programmatic = true;  // Its blocks may start before the kernel before has ended.

  using Attributes = std::array<cudaLaunchAttribute, 2>;

  cudaLaunchConfig_t config(void* stream, Attributes& attributes) const {
    if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
    unsigned count = 0;
    if (is_programmatic && current_device_info().capability >= 90) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_blocks > 0) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(cluster_blocks), 1, 1};
    }
    return {.gridDim = dim3(blocks),
            .blockDim = dim3(threads),
            .dynamicSmemBytes = static_cast<std::size_t>(shared_bytes),
            .stream = static_cast<cudaStream_t>(stream),
            .attrs = attributes.data(),
            .numAttrs = count};
  }

  // Lifts the default limits on shared memory and cluster size, where this launch passes them.
  template <class Kernel>
  void allow(Kernel kernel) const {
    if (shared_bytes > kPortableSharedBytes) expect_hopper_backend(shared_bytes);
    if (shared_bytes > 48 * 1024) {
      check(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    }
    if (cluster_blocks > 8) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    }
  }

  template <class... Params>
  [[nodiscard]] cudaError_t attempt(void* stream, void (*kernel)(Params...),
                                    const std::type_identity_t<Params>&... args) const {
    allow(kernel);
    Attributes attributes{};
    const cudaLaunchConfig_t settings = config(stream, attributes);
    return cudaLaunchKernelEx(&settings, kernel, args...);
  }

  template <class... Params>
  void now(void* stream, void (*kernel)(Params...),
           const std::type_identity_t<Params>&... args) const {
    check(attempt(stream, kernel, args...));
  }

  template <class... Params>
  void enqueue(Call& call, void (*kernel)(Params...),
               const std::type_identity_t<Params>&... args) const {
    call.enqueue(
        [launch = *this, kernel, args...](void* stream) { launch.now(stream, kernel, args...); });
  }

  // How many of this launch's blocks one SM holds at once.
  template <class Kernel>
  int resident_blocks(Kernel kernel) const {
    allow(kernel);
    int count = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, threads, shared_bytes));
    return count;
  }

  // How many of this launch's clusters the device holds at once.
  template <class Kernel>
  int resident_clusters(Kernel kernel) const {
    allow(kernel);
    Attributes attributes{};
    const cudaLaunchConfig_t settings = config(nullptr, attributes);
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &settings));
    return clusters;
  }
};

// The threads of a kernel that one SM has registers for, in blocks of 128. The query is slow, so it
// is made once for each device.
template <auto kKernel>
int resident_threads(Device device) {
  constexpr int kBlock = 128;
  static std::vector<std::atomic<int>> known(devices().size());
  std::atomic<int>& threads = known[device.index];
  if (threads == 0) {
    const DeviceGuard guard(device);
    threads = kBlock * Launch{.blocks = 1, .threads = kBlock}.resident_blocks(kKernel);
  }
  return threads;
}

}  // namespace hyperfuse::gpu
