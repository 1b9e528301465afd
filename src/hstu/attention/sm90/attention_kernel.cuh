// The attention mainloop (hstu/attention/gpu/mainloop.hpp) on Hopper. docs/kernels.md explains the
// schedule.
//
// The kernel is persistent and warp-specialised. A work tile is C::kBlockM rows of M in one head. A
// producer loads its tiles with TMA, and two consumer warpgroups multiply them with wgmma.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "hstu/attention/sm90/consumer.cuh"
#include "hstu/attention/sm90/producer.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C, template <class, Pass> class ConsumerOf>
__global__ void __launch_bounds__(kThreads, 1)
    attention_kernel(const __grid_constant__ Params params) {
  constexpr int kProducerRegisters = C::kHasBiasTile ? 56 : 40;
  constexpr int kConsumerRegisters = (kRegistersOfWarpgroups - kProducerRegisters) / kConsumers;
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
  if (params.waits_first) ptx::pdl_wait();
  ptx::pdl_trigger();
  if (warp < kConsumerWarps) {
    ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    if constexpr (!C::kSharesRows) {
      ConsumerOf<C, C::kPass>(params, shared, warp).run();
    } else if (warp < kConsumerWarps / 2) {
      ConsumerOf<C, Pass::grad_k>(params, shared, warp).run();
    } else {
      ConsumerOf<C, Pass::grad_v>(params, shared, warp).run();
    }
    if constexpr (has_pv_gemm(C::kPass)) ptx::pdl_wait();
  } else {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    Producer<C>(params, shared, warp - kConsumerWarps).run();
  }
}

template <class C, template <class, Pass> class ConsumerOf>
void launch_pass(const MainloopParams& mainloop, bool waits_first, void* stream) {
  static_assert(sizeof(SharedStorage<C>) <= kMaxSharedBytes);
  const GpuAttentionParams& problem = mainloop.problem;
  Params params{.tma_m = {},
                .tma_n = {},
                .tma_out = {},
                .mainloop = mainloop,
                .head_groups = FastDivmod(mainloop.m.heads / C::kHeads),
                .has_out_map = C::kUsesTmaStore && problem.v_size % 8 == 0,
                .waits_first = waits_first};
  if (params.has_out_map) {
    const HeadRows out{problem.out.first.address, problem.out.stride, problem.v_size};
    params.tma_out =
        C::OutTile::map_of(jagged_rows(problem, {{{}, out}, mainloop.m.rows, problem.heads}, 1));
  }
  for (int i = 0; i < 2; ++i) {
    if (i < C::kMOperands) params.tma_m[i] = C::QTile::map_of(jagged_rows(problem, mainloop.m, i));
    params.tma_n[i] = C::KvTile::map_of(jagged_rows(problem, mainloop.n, i));
  }
  gpu::Launch{.blocks = std::min(mainloop.schedule.capacity * params.head_groups.divisor(),
                                 gpu::current_device_info().multiprocessors),
              .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage<C>)}
      .now(stream, attention_kernel<C, ConsumerOf>, params);
}

// If so, consumers that share their rows beat a pass each for dK and dV. Both ways give the same
// bits, so the batch's mean length may decide.
inline bool is_bound_by_memory(const Batch& batch) {
  constexpr std::int64_t kMostMeanKeys = 512;
  return batch.key_rows <= kMostMeanKeys * batch.sequences;
}

// The schedulers go first. The kernels after them write different rows, so once one has waited for
// the schedulers, the next may start on the multiprocessors that it leaves. That one waits only at
// its end, so that its own end stands for them all.
template <template <class, Pass, int, BiasMode> class ConfigOf,
          template <class, Pass> class ConsumerOf, class T, int kHeadDim, BiasMode kBiasMode>
void enqueue_passes(const GpuAttentionParams& problem, Call& call) {
  const auto for_passes = [&](auto body) {
    if (!problem.is_backward) return body.template operator()<Pass::out>();
    if constexpr (kBiasMode == BiasMode::none && !fuses_dk_dv(Backend::sm90, kHeadDim, kBiasMode)) {
      if (is_bound_by_memory(problem.batch)) {
        body.template operator()<Pass::grad_q>();
        return body.template operator()<Pass::grad_kv>();
      }
    }
    for_backward_passes<Backend::sm90, kHeadDim, kBiasMode>(body);
  };
  std::vector<MainloopParams> mainloops;
  for_passes([&]<Pass kPass>() {
    using C = ConfigOf<T, kPass, kHeadDim, kBiasMode>;
    mainloops.push_back(plan_pass(problem, kPass, C::kBlockM, C::kBlockN, call));
  });
  auto mainloop = mainloops.cbegin();
  for_passes([&]<Pass kPass>() {
    constexpr bool kIsLast = has_pv_gemm(kPass);
    const bool has_short = problem.short_sequences.longest > 0;
    if (kIsLast && has_short) attend_short(problem, call);
    const bool waits_first = !kIsLast || (!problem.is_backward && !has_short);
    call.enqueue(std::bind_front(launch_pass<ConfigOf<T, kPass, kHeadDim, kBiasMode>, ConsumerOf>,
                                 *mainloop, waits_first));
    finish_pass(*mainloop++, call);
  });
}

template <BiasMode kBiasMode>
void run_mainloop(const GpuAttentionParams& problem, Call& call) {
  with_types<Backend::sm90>(problem, [&]<class T, int kHeadDim>() {
    enqueue_passes<Config, Consumer, T, kHeadDim, kBiasMode>(problem, call);
  });
}

}  // namespace hyperfuse::hstu::sm90
