// The attention mainloop (hstu/attention/gpu/mainloop.hpp) in the 16-bit types, with cp.async and
// mma.sync, for any GPU from sm_80 on. A block takes one head of an M tile.
#pragma once

#include "hstu/attention/sm80/warp_mainloop.cuh"

namespace hyperfuse::hstu::sm80 {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kShape.blocks)
    attention_kernel(const __grid_constant__ MainloopParams mainloop, const BiasMode bias_mode) {
  using T = typename C::T;
  constexpr bool kIsKvPass = is_kv_pass(C::kPass);
  extern __shared__ __align__(kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(memory);
  const GpuAttentionParams& problem = mainloop.problem;
  const Schedule& schedule = mainloop.schedule;
  const auto number = static_cast<int>(blockIdx.x / mainloop.m.heads);
  const auto head = static_cast<int>(blockIdx.x % mainloop.m.heads);
  ptx::pdl_wait_and_trigger();
  if (number >= schedule.state->tiles) return;

  const auto load = [&](auto& rows, const Sequence& sequence, bool of_m, int operand, int first,
                        int of_head) {
    const HeadRows& source = (of_m ? mainloop.m : mainloop.n).operands[operand];
    const int offset = of_m == kIsKvPass ? sequence.k_row_offset : sequence.q_row_offset;
    rows.template load<C::kThreads>(source.at<T>(offset + first, of_head), source.row_stride,
                                    sequence.length - first,
                                    operand == 0 ? problem.qk_size : problem.v_size);
  };
  const auto n_head = [&](const NTile& tile) {
    return n_head_of<kIsKvPass>(problem, shared.head, tile.sharer);
  };
  // Also lists the tile after that one.
  const auto load_stage = [&](unsigned index) {
    const NTile tile = shared.n_tile(index);
    HF_UNROLL
    for (int i = 0; i < 2; ++i)
      load(shared.stage(index)[i], shared.m_tile.sequence, false, i, tile.first, n_head(tile));
    ptx::cp_async_commit();
    if (threadIdx.x == 0 && !tile.is_last)
      shared.n_tile(index + 1) = shared.blocks.next(shared.block_mask);
    __syncwarp();
  };

  const MTile m_tile = schedule.tiles[number];
  HF_UNROLL
  for (int i = 0; i < C::kMOperands; ++i)
    load(shared.m_rows(i), m_tile.sequence, true, i, m_tile.first, head);
  if (threadIdx.x == 0) {
    typename C::Blocks blocks(problem.masks, m_tile, schedule.block_mask(number),
                              problem.heads_per_kv_head.divisor());
    shared.n_tile(0) = blocks.next(schedule.block_mask(number));
    shared.blocks = blocks;
    shared.m_tile = m_tile;
    shared.head = head;
    shared.block_mask = schedule.block_mask(number);
  }
  __syncthreads();
  load_stage(0);
  if constexpr (C::kShape.m_in_registers > 0) {
    ptx::cp_async_wait<0>();
    __syncthreads();
  }
  WarpMainloop<C> warp(problem, shared, bias_mode);
  HF_NO_UNROLL
  for (unsigned index = 0;; ++index) {
    ptx::cp_async_wait<0>();
    __syncthreads();
    const NTile& tile = shared.n_tile(index);
    if (!tile.is_last) load_stage(index + 1);
    warp.add_tile(shared.stage(index), tile, kIsKvPass ? n_head(tile) : shared.head);
    if (tile.is_last) break;
  }
  warp.store(mainloop.split_kv, shared.head);
}

template <class C>
void enqueue_pass(const GpuAttentionParams& problem, Call& call) {
  static_assert(sizeof(SharedStorage<C>) <= gpu::kPortableSharedBytes);
  const MainloopParams mainloop = plan_pass(problem, C::kPass, C::kBlockM, C::kShape.block_n, call);
  gpu::Launch{.blocks = std::int64_t{mainloop.schedule.capacity} * mainloop.m.heads,
              .threads = C::kThreads,
              .shared_bytes = sizeof(SharedStorage<C>)}
      .enqueue(call, attention_kernel<C>, mainloop, bias_mode_of(problem));
  finish_pass(mainloop, call);
}

// Queues the forward, or the backward's passes.
template <bool kHasBias>
void enqueue_passes(const GpuAttentionParams& problem, Call& call) {
  gpu::with_16_bit_type(problem.dtype, [&]<class T>() {
    with_padded_head_size(problem, [&]<int kHeadDim>() {
      const auto enqueue = [&]<Pass kPass>() {
        enqueue_pass<Config<T, kPass, kHeadDim, kHasBias>>(problem, call);
      };
      if (!problem.is_backward) return enqueue.template operator()<Pass::out>();
      for_backward_passes<Backend::cuda, kHeadDim, BiasMode::dense>(enqueue);
    });
  });
}

}  // namespace hyperfuse::hstu::sm80
