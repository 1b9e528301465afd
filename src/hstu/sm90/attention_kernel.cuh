// The attention mainloop (hstu/gpu/mainloop.hpp) on Hopper. docs/kernels.md explains the schedule.
//
// The kernel is persistent and warp-specialised. A work tile is 128 rows of M in one head. A
// producer loads its tiles with TMA, and two consumer warpgroups multiply them with wgmma.
#pragma once

#include <algorithm>
#include <functional>

#include "hstu/sm90/attention.hpp"
#include "hstu/sm90/consumer.cuh"
#include "hstu/sm90/producer.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    attention_kernel(const __grid_constant__ Params params) {
  constexpr int kProducerRegisters = C::kHasBiasTile ? 56 : 40;
  constexpr int kConsumerRegisters = (504 - kProducerRegisters) / kConsumers;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(memory);
  const int warp = gpu::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.pipeline_q.init(C::kMOperands);
    constexpr int kBiasProducerWarps = C::kHasBiasTile ? kWarpgroupThreads / gpu::kWarpSize : 0;
    shared.pipeline_k.init(1 + kBiasProducerWarps * ptx::kWarpArrivals);
    shared.pipeline_v.init(1);
    for (int i = 0; i < C::kMOperands; ++i) ptx::prefetch_tensor_map(params.tma_m[i]);
    for (const CUtensorMap& map : params.tma_n) ptx::prefetch_tensor_map(map);
  }
  ptx::fence_barrier_init();
  __syncthreads();
  // The short sequences' kernel has waited for the scheduler before it let this one start, and
  // writes other rows. So its last blocks run beside our first, and only our end waits for it.
  if (!params.follows_short) ptx::pdl_wait();
  ptx::pdl_trigger();
  if (warp < kConsumerWarps) {
    ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer<C>(params, shared, warp).run();
  } else {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    Producer<C>(params, shared, warp - kConsumerWarps).run();
    ptx::pdl_wait();
  }
}

template <class C>
void launch_pass(const MainloopParams& mainloop, bool follows_short, void* stream) {
  static_assert(sizeof(SharedStorage<C>) <= 227 * 1024);
  const GpuAttentionParams& problem = mainloop.problem;
  Params params{.tma_m = {},
                .tma_n = {},
                .tma_out = {},
                .mainloop = mainloop,
                .has_out_map = C::kUsesTmaStore && problem.v_size % 8 == 0, .follows_short = follows_short};
  if (params.has_out_map) {
    const HeadRows out{problem.out.first.address, problem.out.stride, problem.v_size};
    params.tma_out = C::OutTile::map_of(jagged_rows(problem, {{{}, out}, mainloop.m.rows}, 1));
  }
  for (int i = 0; i < 2; ++i) {
    if (i < C::kMOperands) params.tma_m[i] = C::QTile::map_of(jagged_rows(problem, mainloop.m, i));
    params.tma_n[i] = C::KvTile::map_of(jagged_rows(problem, mainloop.n, i));
  }
  gpu::Launch{.blocks = std::min(mainloop.schedule.capacity * problem.heads,
                                 gpu::current_device_info().multiprocessors),
              .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage<C>)}
      .now(stream, attention_kernel<C>, params);
}

template <Pass kPass, int kHeadDim, BiasMode kBiasMode>
void enqueue_pass(const GpuAttentionParams& problem, Call& call) {
  const MainloopParams mainloop = plan_pass(problem, kPass, kBlockM, call);
  // In the last pass, after `plan_pass` has zeroed whatever it zeroes.
  const bool follows_short = problem.short_sequences.longest > 0 && has_pv_gemm(kPass);
  if (follows_short) attend_short(problem, call);
  gpu::with_16_bit_type(problem.dtype, [&]<class T>() {
    call.enqueue(std::bind_front(launch_pass<Config<T, kPass, kHeadDim, kBiasMode>>, mainloop, follows_short));
  });
  finish_pass(mainloop, call);
}

template <BiasMode kBiasMode>
void AttentionKernels<kBiasMode>::forward(const GpuAttentionParams& problem, Call& call) {
  with_padded_head_size(problem, [&]<int kHeadDim>() {
    enqueue_pass<Pass::out, kHeadDim, kBiasMode>(problem, call);
  });
}

template <BiasMode kBiasMode>
void AttentionKernels<kBiasMode>::backward(const GpuAttentionParams& problem, Call& call) {
  with_padded_head_size(problem, [&]<int kHeadDim>() {
    for_backward_passes<Backend::sm90, kHeadDim, kBiasMode>(
        [&]<Pass kPass>() { enqueue_pass<kPass, kHeadDim, kBiasMode>(problem, call); });
  });
}

}  // namespace hyperfuse::hstu::sm90
