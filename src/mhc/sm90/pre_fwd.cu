// The step in one pass over the streams, for n = 4. docs/kernels.md explains the schedule.
//
// A cluster takes tiles of 8 tokens, and each of its blocks one group of columns. In a block, 8
// projector warps hold that group of `fn` in registers, and 4 mixer warps do the column-wise
// arithmetic.
#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "core/dtype.hpp"
#include "mhc/backends.hpp"
#include "mhc/sm90/elementwise_warp.cuh"
#include "mhc/sm90/mma_warp.cuh"

namespace hyperfuse::mhc::sm90 {
namespace {

constexpr int kProjectorRegisters = 224;  // 192 of them are weights.
constexpr int kMixerRegisters = 56;

// Below this the two short kernels of the portable step win: they spread `fn` more thinly.
constexpr std::int64_t kMinElements = 384 * 4096;
constexpr std::int64_t kMaxTokens = 1 << 28;  // Rows are counted in 32 bits.
constexpr int kSharedBytes = 222 * 1024;

template <class C>
HF_DEVICE void initialise(const Block<C>& block) {
  Shared<C>& shared = block.shared;
  if (gpu::warp_index() == kProjectors && ptx::elect_one()) {
    ptx::init_all(shared.loaded, kTokensPerTile);
    ptx::init_all(shared.mixed, kMixers * ptx::kWarpArrivals);
    for (auto& stage : shared.gated) ptx::init_all(stage, ptx::kWarpArrivals);
    for (auto& stage : shared.collapsed) ptx::init_all(stage, ptx::kWarpArrivals);
    for (auto& slot : shared.sums_arrived) ptx::init_all(slot, 2);
    for (auto& parity : shared.y_squares_arrived) ptx::init_all(parity, 1);
  }
  if (!C::kPost && gpu::warp_index() < C::kStages) {
    clear_missing_columns(block, shared.stages[gpu::warp_index()], gpu::lane_index() / 4,
                          gpu::lane_index() % 4, 4);
  }
  for (unsigned i = threadIdx.x; i < sizeof(shared.received) / sizeof(float4); i += kThreads) {
    reinterpret_cast<float4*>(&shared.received)[i] = {};
  }
  ptx::fence_barrier_init();
  ptx::cluster_sync();
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) step_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= kSharedBytes);
  extern __shared__ __align__(128) std::byte memory[];
  const Block<C> block(params, *reinterpret_cast<Shared<C>*>(memory));
  initialise(block);
  gpu::await_previous_kernel();

  const int warp = gpu::warp_index();
  if (warp < kProjectors) {
    HF_NO_UNROLL
    for (int tile = 0; tile < C::kStages && block.has_tile(tile); ++tile)
      load_token(block, tile, warp);
    ptx::grow_registers<kProjectorRegisters>();
    project(block, warp);
    ptx::named_wait(kProjectorsMet, kProjectorThreads);
    finish_owned_tokens(block);
  } else {
    ptx::shrink_registers<kMixerRegisters>();
    Mixer<C>(block, warp - kProjectors).run();
  }
}

gpu::Launch launch_of(int clusters, int groups) {
  return {.blocks = std::int64_t{clusters} * groups,
          .threads = kThreads,
          .shared_bytes = kSharedBytes,
          .cluster_blocks = groups};
}

// A property of the device, and too slow to ask for on every call. 0 on a small partition of one.
int resident_clusters(int device, int groups) {
  static std::vector<std::array<std::atomic<int>, kMaxCluster>> known(gpu::devices().size());
  std::atomic<int>& clusters_plus_one = known[device][groups - 1];
  if (clusters_plus_one == 0) {
    const gpu::DeviceGuard guard({.kind = DeviceKind::cuda, .index = device});
    clusters_plus_one =
        1 + launch_of(1, groups).resident_clusters(step_kernel<Config<gpu::bf16, false>>);
  }
  return clusters_plus_one - 1;
}

}  // namespace

// st.async is undefined in a cluster of one block.
bool suits_step(const Extent& extent, int device) {
  const int groups = Slicing(extent.width).groups;
  return size_of(extent.dtype) == 2 && extent.streams == kStreams &&
         extent.width % kLaneColumns == 0 && groups >= 2 && groups <= kMaxCluster &&
         extent.tokens * extent.width >= kMinElements && extent.tokens <= kMaxTokens &&
         resident_clusters(device, groups) > 0;
}

void run(const Step& step, const Mix* previous, const Call::Work& otherwise, Call& call) {
  const Slicing slicing(step.width);
  const auto tokens = static_cast<int>(step.tokens);
  Params params{.step = step,
                .previous = previous == nullptr ? Mix{} : *previous,
                .slicing = slicing,
                .tokens = tokens,
                .width = static_cast<int>(step.width),
                .clusters = std::min(resident_clusters(call.device().index, slicing.groups),
                                     ceil_div(tokens, kTokensPerTile)),
                .owners = 0,
                .owned_before = 0};
  for (int place = 0; place < kTokensPerTile; ++place) {
    params.owners |= place % slicing.groups << (4 * place);
    params.owned_before |= place / slicing.groups << (4 * place);
  }
  if (!step.saved) params.step.saved = call.scratch(step.tokens * kSums, DType::float32);
  gpu::with_16_bit_type(step.dtype, [&]<class T>() {
    const auto kernel =
        previous == nullptr ? step_kernel<Config<T, false>> : step_kernel<Config<gpu::bf16, true>>;
    call.enqueue([=](void* stream) {
      // A captured launch would only fail later, with the whole graph.
      if (gpu::is_capturing(stream) && gpu::has_green_context(stream)) return otherwise(stream);
      const cudaError_t error =
          launch_of(params.clusters, params.slicing.groups).attempt(stream, kernel, params);
      error == cudaErrorInvalidClusterSize ? otherwise(stream) : gpu::check(error);
    });
  });
}

}  // namespace hyperfuse::mhc::sm90
