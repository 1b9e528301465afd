// The mainloop of paged attention. docs/kernels.md explains it.
//
// Persistent blocks take work tiles, and all their warps load and compute. Several blocks share a
// multiprocessor, and hide each other's latencies. A back end's `C` has the tile shapes and the
// GEMMs.
#pragma once

#include <algorithm>

#include "hstu/attention/paged/gpu/copies.cuh"
#include "hstu/attention/paged/gpu/scores.cuh"

namespace hyperfuse::hstu {

template <class C>
struct PagedStorage {
  typename C::QTile q;
  PagedStage<C> stages[C::kStages];
  std::int64_t times[C::kStages][C::kBlockN];
  // The work tile. Reading it again spares registers.
  MTile tile;
  int kv_head;
  int next_work_tile;
};

// The N tiles that an M tile sees. Those in pages start at multiples of their size, and those of
// the new rows at such distances from the first.
template <class C>
class PagedBlockRange {
 public:
  HF_DEVICE PagedBlockRange(const PagedParams& params, const MTile& tile, int cached)
      : problem_(params.problem), tile_(tile), cached_(cached) {
    visible_ = problem_.visibility(tile.sequence)
                   .keys_seen_by(queries())
                   .within(params.tiling.keys_of(tile));
  }

  // These give kNoPosition if there is no more.
  HF_DEVICE int first() { return tile_from(0); }

  HF_DEVICE int after(int first) {
    if (first < consecutive_until_) [[likely]]
      return first + C::kBlockN;
    return first == kNoPosition ? first : tile_from(keys_of(first).end);
  }

  HF_DEVICE Range keys_of(int first) const {
    return {first, min(first + C::kBlockN, first < cached_ ? cached_ : tile_.sequence.length)};
  }

 private:
  HF_DEVICE Range queries() const {
    return queries_of_rows(problem_, tile_.sequence, tile_.first, C::kBlockM);
  }

  HF_DEVICE int tile_from(int key) {
    HF_NO_UNROLL
    for (key = visible_.next(key); key != kNoPosition; key = visible_.next(key)) {
      const int first = key - (key < cached_ ? key : key - cached_) % C::kBlockN;
      if (!problem_.key_ranges) {
        consecutive_until_ = min(visible_.end_of_part_at(key), cached_) - C::kBlockN;
        return first;
      }
      key = next_in_ranges(key);
      if (key < keys_of(first).end) return first;
    }
    return kNoPosition;
  }

  // Each warp finds it for itself.
  HF_DEVICE int next_in_ranges(int key) const {
    const Range rows = queries();
    int found = kNoPosition;
    HF_NO_UNROLL
    for (int query = rows.begin + gpu::lane_index(); query < rows.end; query += gpu::kWarpSize) {
      HF_NO_UNROLL
      for (int number = 0; number < problem_.key_ranges.count; ++number)
        found = min(
            found,
            next_in(problem_.packed_ranges.at(tile_.sequence.q_row_offset + query, number), key));
    }
    return __reduce_min_sync(gpu::kAllLanes, found);
  }

  const GpuAttentionParams& problem_;
  const MTile& tile_;
  int cached_;
  RangeSet visible_;
  int consecutive_until_ = 0;  // A tile before this position is followed by its neighbour.
};

template <int kCount>
HF_DEVICE void multiply_by(float factor, float (&sums)[kCount]) {
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= factor;
}

// Leaves the unscaled result in `sums`.
template <class C>
HF_DEVICE void run_paged_mainloop(const PagedParams& params, PagedStorage<C>& shared,
                                  const auto& rows, float (&sums)[C::kHeadDim / 2]) {
  constexpr int kAhead = C::kStages - 1;
  const GpuAttentionParams& problem = params.problem;
  const int warp = gpu::warp_index();
  const int& kv_head = shared.kv_head;
  PagedCopies<C> copies(params, shared.tile, kv_head);
  PagedBlockRange<C> block_range(params, shared.tile, copies.cached());
  int next = block_range.first();
  copies.look_up_pages(next);
  copies.load_q(shared.q);

  int in_flight[kAhead];  // The tiles' first positions.
  const auto load_next = [&](int stage) {
    HF_UNROLL
    for (int i = 0; i < kAhead; ++i) in_flight[i] = i + 1 < kAhead ? in_flight[i + 1] : next;
    if (next != kNoPosition) copies.load(shared.stages[stage], shared.times[stage], next);
    ptx::cp_async_commit();
    next = block_range.after(next);
    copies.look_up_pages(next);
  };
  HF_UNROLL
  for (int i = 0; i < kAhead; ++i) in_flight[i] = kNoPosition;
  HF_NO_UNROLL
  for (int stage = 0; stage < kAhead; ++stage) load_next(stage);
  if (problem.batch.page_table.append && shared.tile.split == 0) copies.append();

  // FP8's scales apply to the tiles in pages, which come first.
  const float alpha = problem.alpha.as<float>() * Silu<typename C::T>::kUnit;
  const bool is_fp8 = C::is_fp8(problem.pages);
  const float page_alpha = is_fp8 ? alpha * problem.pages.k.scale(kv_head) : alpha;
  // The votes tell the compiler that the loops are uniform, which keeps descriptors cheap.
  HF_NO_UNROLL
  for (int stage = 0; gpu::warp_any(in_flight[0] != kNoPosition);
       stage = stage == kAhead ? 0 : stage + 1) {
    const int first = in_flight[0];
    const bool is_in_pages = first < copies.cached();
    ptx::cp_async_wait<kAhead - 1>();
    copies.widen(shared.stages[stage], first);
    C::end_pv_gemm(sums);
    C::publish_tiles();
    float s[C::kBlockN / 2];
    C::begin_qk_gemm(s, shared.q, shared.stages[stage].k, warp, rows.exist());
    load_next(stage == 0 ? kAhead : stage - 1);
    C::end_qk_gemm(s);
    if (rows.exist())
      rows.activate(s, is_in_pages ? page_alpha : alpha, block_range.keys_of(first),
                    shared.times[stage]);
    C::begin_pv_gemm(sums, s, shared.stages[stage].v, rows.exist());
    if (is_fp8 && is_in_pages && in_flight[0] >= copies.cached()) {
      C::end_pv_gemm(sums);
      multiply_by(problem.pages.v.scale(kv_head), sums);
    }
  }
  C::end_pv_gemm(sums);
  ptx::cp_async_wait<0>();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    paged_attention_kernel(const __grid_constant__ PagedParams params) {
  extern __shared__ __align__(1024) std::byte paged_memory[];
  // Without the shuffle, the address is found anew in divergent branches, and so is no longer
  // uniform.
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(paged_memory));
  auto& shared = *static_cast<PagedStorage<C>*>(
      __cvta_shared_to_generic(__shfl_sync(gpu::kAllLanes, address, 0)));
  ptx::pdl_wait_and_trigger();
  const Schedule& schedule = params.schedule;
  HF_NO_UNROLL
  for (auto work_tile = static_cast<int>(blockIdx.x);
       gpu::warp_any(params.kv_heads.quotient(work_tile) < schedule.state->tiles);
       work_tile = shared.next_work_tile) {
    if (threadIdx.x == 0) {
      shared.tile = schedule.tiles[params.kv_heads.quotient(work_tile)];
      shared.kv_head = params.kv_heads.remainder(work_tile);
    }
    __syncthreads();
    // By the warp that is least likely to have rows.
    const auto take_next = [&] {
      if (threadIdx.x == C::kThreads - 1)
        shared.next_work_tile =
            static_cast<int>(gridDim.x) + atomicAdd(&schedule.state->work_tiles_taken, 1);
    };
    if (gpu::warp_any(params.is_bad[shared.tile.sequence.index])) {
      take_next();
    } else {
      const PackedRows<typename C::T, C::kBlockN> rows(params, shared.tile, gpu::warp_index());
      float sums[C::kHeadDim / 2] = {};
      run_paged_mainloop(params, shared, rows, sums);
      take_next();
      if (rows.exist()) rows.store(sums, shared.kv_head);
    }
    __syncthreads();
  }
}

template <class C>
void enqueue_paged_attention(const AttentionParams& problem, Call& call) {
  const PagedParams params = plan_paged(problem, C::kBlockM, C::kHeadDim, call);
  const std::int64_t most = std::int64_t{params.schedule.capacity} * problem.kv_heads;
  gpu::Launch{
      .blocks = std::min<std::int64_t>(most, C::kBlocks * gpu::multiprocessors(call.device())),
      .threads = C::kThreads,
      .shared_bytes = sizeof(PagedStorage<C>)}
      .enqueue(call, paged_attention_kernel<C>, params);
}

}  // namespace hyperfuse::hstu
