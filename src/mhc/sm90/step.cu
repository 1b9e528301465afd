// The step in one pass over the streams, for n = 4. docs/kernels.md explains the schedule.
//
// A cluster takes tiles of 8 tokens, and each of its blocks one group of columns. In a block, 8
// projector warps hold that group of `fn` in registers, and 4 mover warps do all else.
#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "core/number.hpp"
#include "mhc/backends.hpp"
#include "mhc/sm90/mover.cuh"
#include "mhc/sm90/projector.cuh"

namespace hyperfuse::mhc::sm90 {
namespace {

constexpr int kProjectorRegisters = 224;  // 192 of them are weights.
constexpr int kMoverRegisters = 56;

// Below this the two short kernels of the portable step win: they spread `fn` more thinly.
constexpr std::int64_t kMinElements = 384 * 4096;

template <class T>
HF_DEVICE void initialise(const Block<T>& block) {
  Shared<T>& shared = block.shared;
  const int thread = static_cast<int>(threadIdx.x);
  if (gpu::warp_index() == kProjectors && ptx::elect_one()) {
    for (auto& stage : shared.loaded) ptx::init_all(stage, 1);
    for (auto& parity : shared.exchanged) ptx::init_all(parity, 1);
    ptx::init_all(shared.ready, kMovers);
    ptx::init_all(shared.projected, kProjectors);
  }
  for (unsigned i = thread; i < sizeof(shared.group_sums) / sizeof(float4); i += kThreads) {
    reinterpret_cast<float4*>(shared.group_sums)[i] = {};
  }
  // No load ever writes the last group's missing columns, and 0 times a stale NaN is not 0.
  if (thread < kStages * kTokensPerTile * kStreams) {
    const int token = thread / kStreams;
    T* row = &shared.x[token / kTokensPerTile][token % kTokensPerTile]
                      [thread % kStreams * kMaxGroupColumns];
    HF_NO_UNROLL
    for (int column = block.columns; column < 2 * block.params.slicing.slice_columns;
         column += kLaneColumns) {
      *reinterpret_cast<uint4*>(row + column) = {};
    }
  }
  ptx::fence_barrier_init();
  ptx::cluster_sync();
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    step_kernel(const __grid_constant__ Params<T> params) {
  extern __shared__ __align__(128) std::byte memory[];
  const Block<T> block(params, *reinterpret_cast<Shared<T>*>(memory));
  initialise(block);
  gpu::await_previous_kernel();

  const int warp = gpu::warp_index();
  if (warp < kProjectors) {
    ptx::grow_registers<kProjectorRegisters>();
    project(block, warp);
    ptx::named_wait(kSumsWritten, kThreads);
    finish_owned_tokens(block);
  } else {
    ptx::shrink_registers<kMoverRegisters>();
    Mover<T>(block, warp - kProjectors).run();
  }
}

gpu::Launch launch_of(int clusters, int groups, void* stream) {
  return {.blocks = std::int64_t{clusters} * groups,
          .threads = kThreads,
          .stream = stream,
          .shared_bytes = sizeof(Shared<gpu::bf16>),
          .cluster_blocks = groups};
}

// A property of the device, and too slow to ask for on every call. 0 on a small partition of one.
int resident_clusters(int device, int groups) {
  static std::vector<std::array<std::atomic<int>, kMaxCluster>> known(gpu::devices().size());
  std::atomic<int>& clusters_plus_one = known[device][groups - 1];
  if (clusters_plus_one == 0) {
    const gpu::DeviceGuard guard({.kind = DeviceKind::cuda, .index = device});
    clusters_plus_one = 1 + launch_of(1, groups, nullptr).resident_clusters(step_kernel<gpu::bf16>);
  }
  return clusters_plus_one - 1;
}

}  // namespace

// st.async is undefined in a cluster of one block.
bool suits_step(const Extent& extent, int device) {
  const int groups = Slicing(extent.width).groups;
  return size_of(extent.dtype) == 2 && extent.streams == kStreams &&
         extent.width % kLaneColumns == 0 && groups >= 2 && groups <= kMaxCluster &&
         extent.tokens * extent.width >= kMinElements && extent.tokens <= INT32_MAX / 2 &&
         resident_clusters(device, groups) > 0;
}

std::int64_t step_scratch_floats(const Extent& extent) {
  return extent.tokens * sums_stride(kStreams);
}

void step(const Step<>& step, float* scratch, void* stream) {
  const Slicing slicing(step.width);
  const int tiles = ceil_div(static_cast<int>(step.tokens), kTokensPerTile);
  const int clusters = std::min(resident_clusters(gpu::current_device(), slicing.groups), tiles);
  gpu::with_16_bit_type(step.dtype, [&]<class T>() {
    launch_of(clusters, slicing.groups, stream)(
        step_kernel<T>, Params<T>{step.as<T, float, float>(), slicing, clusters, scratch});
  });
}

}  // namespace hyperfuse::mhc::sm90
