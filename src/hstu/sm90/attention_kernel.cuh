// A sweep (hstu/gpu/mainloop.hpp) on Hopper. docs/kernels.md explains the schedule.
//
// Persistent blocks take *items*, 128 own rows of one head. A *producer* loads their tiles,
// and two *consumer* warpgroups multiply them.
#pragma once

#include <algorithm>
#include <functional>

#include "hstu/sm90/attention.hpp"
#include "hstu/sm90/consumer.cuh"
#include "hstu/sm90/producer.cuh"

namespace hyperfuse::hstu::sm90 {

inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;

template <class C>
__global__ void __launch_bounds__(kThreads, 1) sweep_kernel(const __grid_constant__ Params params) {
  constexpr int kProducerRegisters = C::kTakesNotes ? 56 : 40;
  constexpr int kConsumerRegisters = (504 - kProducerRegisters) / kConsumers;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = gpu::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.own_ring.init(C::kOwnOperands);
    constexpr int kAnnotatorWarps = C::kTakesNotes ? kWarpgroupThreads / gpu::kWarpSize : 0;
    shared.first_ring.init(1 + kAnnotatorWarps * ptx::kWarpArrivals);
    shared.second_ring.init(1);
    for (int i = 0; i < C::kOwnOperands; ++i) ptx::prefetch_map(params.own[i]);
    for (const CUtensorMap& map : params.streamed) ptx::prefetch_map(map);
  }
  ptx::fence_barrier_init();
  __syncthreads();
  gpu::await_previous_kernel();
  if (warp < kConsumerWarps) {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<C>(params, shared, warp).run();
  } else {
    ptx::shrink_registers<kProducerRegisters>();
    Producer<C>(params, shared, warp - kConsumerWarps).run();
  }
}

template <class C>
void launch_sweep(const Sweep& sweep, void* stream) {
  static_assert(sizeof(Shared<C>) <= 227 * 1024);
  const Attention& problem = sweep.problem;
  const auto rows_of = [&](const Side& side, int operand) {
    const HeadRows& rows = side.operands[operand];
    const int width = operand == 0 ? problem.qk_size : problem.v_size;
    return gpu::JaggedRows{rows.data, side.rows,       problem.heads,
                           width,     rows.row_stride, rows.head_stride};
  };
  Params params{.own = {},
                .streamed = {},
                .out = {},
                .sweep = sweep,
                .has_out_map = C::kStagesOut && problem.v_size % 8 == 0};
  if (params.has_out_map) {
    const HeadRows out{sweep.weighted.address, std::int64_t{problem.heads} * problem.v_size,
                       problem.v_size};
    params.out = C::Staged::map_of(rows_of({{{}, out}, sweep.own.rows}, 1));
  }
  for (int i = 0; i < 2; ++i) {
    if (i < C::kOwnOperands) params.own[i] = C::Own::map_of(rows_of(sweep.own, i));
    params.streamed[i] = C::Streamed::map_of(rows_of(sweep.streamed, i));
  }
  gpu::Launch{.blocks = std::min(sweep.schedule.capacity * problem.heads,
                                 gpu::current_device_info().multiprocessors),
              .threads = kThreads,
              .shared_bytes = sizeof(Shared<C>)}
      .now(stream, sweep_kernel<C>, params);
}

template <Pass kPass, int kSize, Extras kExtras>
void enqueue_sweep(const Attention& problem, Call& call) {
  const Sweep sweep = plan_sweep(problem, kPass, kOwnRows, call);
  gpu::with_16_bit_type(problem.dtype, [&]<class T>() {
    call.enqueue(std::bind_front(launch_sweep<Config<T, kPass, kSize, kExtras>>, sweep));
  });
  finish_sweep(sweep, call);
}

template <Extras kExtras>
void Sweeps<kExtras>::forward(const Attention& problem, Call& call) {
  with_padded_size(problem,
                   [&]<int kSize>() { enqueue_sweep<Pass::out, kSize, kExtras>(problem, call); });
}

template <Extras kExtras>
void Sweeps<kExtras>::backward(const Attention& problem, Call& call) {
  with_padded_size(problem, [&]<int kSize>() {
    for_backward_passes<(kSize <= (kExtras == Extras::dense ? 64 : 128))>(
        [&]<Pass kPass>() { enqueue_sweep<kPass, kSize, kExtras>(problem, call); });
  });
}

}  // namespace hyperfuse::hstu::sm90
