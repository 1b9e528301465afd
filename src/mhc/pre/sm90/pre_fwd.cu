// `pre` in one pass over the streams, for n = 4. docs/kernels.md explains the schedule.
//
// A cluster takes tiles of 8 tokens, and each of its blocks one group of columns. In a block, 8 MMA
// warps hold that group of `fn` in registers, and 4 elementwise warps do the rest.
#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "core/dtype.hpp"
#include "mhc/pre/params.hpp"
#include "mhc/pre/sm90/elementwise_warp.cuh"
#include "mhc/pre/sm90/mma_warp.cuh"

namespace hyperfuse::mhc::sm90 {
namespace {

constexpr int kSharedBytes = 226 * 1024;

template <class C>
HF_DEVICE void initialise(const Block<C>& block) {
  SharedStorage<C>& shared = block.shared;
  if (gpu::warp_index() == kMmaWarps && ptx::elect_one()) {
    ptx::init_all(shared.loaded, kTokensPerTile * ptx::kWarpArrivals);
    ptx::init_all(shared.mixed, kElementwiseWarps * ptx::kWarpArrivals);
    for (auto& stage : shared.gated) ptx::init_all(stage, ptx::kWarpArrivals);
    for (auto& stage : shared.collapsed) ptx::init_all(stage, ptx::kWarpArrivals);
    for (auto& reduce_stage : shared.sums_arrived) ptx::init_all(reduce_stage, 2);
    for (auto& parity : shared.y_squares_arrived) ptx::init_all(parity, 1);
  }
  if (!C::kPost && gpu::warp_index() < C::kStages) {
    clear_missing_columns(block, shared.stages[gpu::warp_index()], gpu::lane_index() / 4,
                          gpu::lane_index() % 4, 4);
  }
  if (C::kPost && !block.params.previous.comb &&
      threadIdx.x < kTokensPerTile * kStreams * kStreams) {
    const unsigned entry = threadIdx.x % (kStreams * kStreams);
    for (Stage<C>& stage : shared.stages)
      stage.comb[threadIdx.x / (kStreams * kStreams)][entry] = entry % (kStreams + 1) == 0 ? 1 : 0;
  }
  for (unsigned i = threadIdx.x; i < sizeof(shared.reduce) / sizeof(float4); i += kThreads) {
    reinterpret_cast<float4*>(&shared.reduce)[i] = {};
  }
  ptx::fence_barrier_init();
  ptx::cluster_sync();
}

// The clusters share out the rows, so that each line is asked for once.
template <class C>
HF_DEVICE void prefetch_weights(const Block<C>& block) {
  constexpr int kLineColumns = 32;
  constexpr int kLanes = C::kColumns / kLineColumns;
  const PreParams& pre = block.params.pre;
  const int column = static_cast<int>(threadIdx.x % kLanes) * kLineColumns;
  for (int row = block.cluster + static_cast<int>(threadIdx.x / kLanes) * block.params.clusters;
       row < pre.rows() * kStreams && column < block.columns;
       row += kThreads / kLanes * block.params.clusters) {
    ptx::prefetch_l2(pre.fn.as<float>() + block.offset(row) + column);
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) pre_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(SharedStorage<C>) <= kSharedBytes);
  extern __shared__ __align__(128) std::byte memory[];
  const Block<C> block(params, *reinterpret_cast<SharedStorage<C>*>(memory));
  prefetch_weights(block);
  initialise(block);
  ptx::pdl_wait_and_trigger();

  const int warp = gpu::warp_index();
  if (warp < kMmaWarps) {
    HF_NO_UNROLL
    for (int tile = 0; tile < C::kStages && block.has_tile(tile); ++tile)
      load_token(block, tile, warp);
    ptx::warpgroup_reg_alloc<C::kMmaRegisters>();
    project(block, warp);
    ptx::named_barrier_sync(kMmaBarrier, kMmaThreads);
    finish_owned_tokens(block);
  } else {
    ptx::warpgroup_reg_dealloc<C::kElementwiseRegisters>();
    ElementwiseWarp<C>(block, warp - kMmaWarps).run();
  }
}

gpu::Launch launch_of(int clusters, int groups) {
  return {.blocks = std::int64_t{clusters} * groups,
          .threads = kThreads,
          .shared_bytes = kSharedBytes,
          .cluster_blocks = groups};
}

// Cached, since the occupancy query is slow. 0 on a partition too small for a cluster.
int resident_clusters(int device, int groups) {
  static std::vector<std::array<std::atomic<int>, kMaxCluster>> known(gpu::devices().size());
  std::atomic<int>& clusters_plus_one = known[device][groups - 1];
  if (clusters_plus_one == 0) {
    const gpu::DeviceGuard guard({.kind = DeviceKind::cuda, .index = device});
    clusters_plus_one =
        1 + launch_of(1, groups).resident_clusters(pre_kernel<Config<gpu::bf16, false>>);
  }
  return clusters_plus_one - 1;
}

}  // namespace

bool cluster_fits(const ProblemShape& shape, int device) {
  return resident_clusters(device, SplitK(shape.width, size_of(shape.dtype), kStreams).groups) > 0;
}

void run(const PreParams& pre, const PostParams* previous, const Call::Work& fallback, Call& call) {
  const SplitK split_k(pre.width, size_of(pre.dtype), kStreams);
  const auto tokens = static_cast<int>(pre.tokens);
  Params params{.pre = pre,
                .previous = previous == nullptr ? PostParams{} : *previous,
                .split_k = split_k,
                .tokens = tokens,
                .width = static_cast<int>(pre.width),
                .clusters = std::min(resident_clusters(call.device().index, split_k.groups),
                                     ceil_div(tokens, kTokensPerTile)),
                .owners = 0,
                .owned_before = 0};
  for (int token_in_tile = 0; token_in_tile < kTokensPerTile; ++token_in_tile) {
    params.owners |= token_in_tile % split_k.groups << (4 * token_in_tile);
    params.owned_before |= token_in_tile / split_k.groups << (4 * token_in_tile);
  }
  if (!pre.saved) params.pre.saved = call.scratch(pre.tokens * kSums, DType::float32);
  gpu::with_device_type(pre.dtype, [&]<class T>() {
    auto kernel = previous == nullptr ? pre_kernel<Config<T, false>> : pre_kernel<Config<T, true>>;
    if (constexpr bool kSaves = sizeof(T) == 2; DotsWithY::are_saved<kStreams, T>(pre)) {
      kernel = previous == nullptr ? pre_kernel<Config<T, false, kSaves>>
                                   : pre_kernel<Config<T, true, kSaves>>;
    }
    call.enqueue([=](void* stream) {
      // A captured launch would only fail later, with the whole graph.
      if (gpu::is_capturing(stream) && gpu::has_green_context(stream)) return fallback(stream);
      const cudaError_t error =
          launch_of(params.clusters, params.split_k.groups).attempt(stream, kernel, params);
      error == cudaErrorInvalidClusterSize ? fallback(stream) : gpu::check(error);
    });
  });
}

}  // namespace hyperfuse::mhc::sm90
