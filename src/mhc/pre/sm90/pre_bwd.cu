// The gradients of the streams and of `fn` in one pass, for n = 4. docs/kernels.md explains it.
//
// A block has 256 columns of every stream, and takes tiles of 8 tokens. Its 8 consumer warps keep
// that part of `fn` in shared memory and of its gradient in registers.
#include "mhc/pre/sm90/pre_bwd_consumer.cuh"
#include "mhc/pre/sm90/pre_bwd_gate.cuh"
#include "mhc/pre/sm90/pre_bwd_producer.cuh"

namespace hyperfuse::mhc::sm90 {
namespace backward {
namespace {

constexpr int kConsumerRegisters = 224;
constexpr int kProducerRegisters = 56;

template <class C>
HF_DEVICE void initialise(const Block<C>& block) {
  SharedStorage<C>& shared = block.shared;
  if (const auto i = static_cast<int>(threadIdx.x); C::kNorm && i < kBackwardColumns / 4) {
    shared.norm_weights[i / 4][i % 4] = NormWeights<typename C::T>::load(
        block.params.backward.forward,
        block.column_tile * kBackwardColumns + i / 4 * 2 * kLaneColumns, i % 4);
  }
  if (threadIdx.x == 0) {
    ptx::init_all(shared.loaded, 1);
    ptx::init_all(shared.published, ptx::kWarpArrivals);
    ptx::init_all(shared.later_loaded, 1);
    shared.gated.init(ptx::kWarpArrivals);
    shared.taken.init(kConsumerWarps * ptx::kWarpArrivals);
    ptx::init_all(shared.consumed, kConsumerWarps * ptx::kWarpArrivals);
    ptx::fence_barrier_init();
  }
  __syncthreads();
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    pre_backward_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(SharedStorage<C>) <= gpu::sm90::kMaxSharedBytes);
  extern __shared__ __align__(1024) std::byte memory[];
  const Block<C> block(params, *reinterpret_cast<SharedStorage<C>*>(memory));
  // The kernel before has waited for the weights, and the producers wait for that one.
  initialise(block);
  const int warp = gpu::warp_index();
  if (warp < kConsumerWarps) {
    ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    consume(block, warp);
  } else {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    ptx::pdl_wait_and_trigger();
    if (warp == kConsumerWarps) Producer<C>(block).run_inputs();
    if (C::kPost && warp == kConsumerWarps + 3) Producer<C>(block).run_later();
    if (warp == kConsumerWarps + 1) publish_gate_parts(block);
    if (warp == kConsumerWarps + 2) GateCollector<C>(block).run();
  }
}

template <class C>
void enqueue(const StreamGradientParams& planned, float* norm_parts, Call& call) {
  call.enqueue([planned, norm_parts](void* stream) {
    const PreParams& pre = planned.backward.forward;
    const auto map_of = [&](InputPtr array, int streams) {
      return gpu::make_jagged_map(
          {array.as<void>(), pre.tokens, streams, pre.width, streams * pre.width, pre.width},
          kTokensPerTile, kPanelColumns, streams);
    };
    // NOLINTNEXTLINE(misc-const-correctness): `post` adds to it.
    Params params{planned,
                  map_of(planned.x, kStreams),
                  map_of(planned.backward.grad_y, 1),
                  {},
                  {},
                  map_of(planned.grad_x.in(), kStreams),
                  {},
                  static_cast<int>(pre.tokens),

                  1 / static_cast<float>(pre.width),
                  norm_parts};
    if constexpr (C::kPost) {
      const InputPtr later = planned.backward.grad_x_from_later;
      params.tma_h = map_of(planned.previous.forward.h, 1);
      params.tma_grad_h = map_of(planned.previous.grad_h.in(), 1);
      params.tma_later = later ? map_of(later, kStreams) : params.tma_x;
    }
    gpu::Launch{
        .blocks = planned.blocks(), .threads = kThreads, .shared_bytes = sizeof(SharedStorage<C>)}
        .now(stream, pre_backward_kernel<C>, params);
  });
}

}  // namespace
}  // namespace backward

void stream_and_fn_gradients(const PreBackwardParams& backward, const PostBackwardParams* previous,
                             const TokenGradients& tokens, gpu::PendingSums& sums, Call& call) {
  const auto planned = StreamGradientParams::plan(backward, previous, tokens, kBackwardColumns,
                                                  gpu::multiprocessors(call.device()), sums, call);
  const PreParams& pre = backward.forward;
  const gpu::PartialSums norm_parts(backward.grad_norm_weight, 1, planned.token_splits, pre.width,
                                    call);
  norm_parts.add_to(sums);
  gpu::with_16_bit_type(pre.dtype, [&]<class T>() {
    using backward::Config, backward::enqueue;
    const auto with_post =
        pre.norm_weight ? enqueue<Config<T, true, true>> : enqueue<Config<T, true, false>>;
    const auto alone =
        pre.norm_weight ? enqueue<Config<T, false, true>> : enqueue<Config<T, false, false>>;
    (previous != nullptr ? with_post : alone)(planned, norm_parts.values(), call);
  });
}

}  // namespace hyperfuse::mhc::sm90
