// A sweep (hstu/gpu/mainloop.hpp) on any GPU from sm_80 on. A block takes one head of an own tile,
// 16 rows a warp.
#pragma once

#include "hstu/gpu/epilogue.cuh"
#include "hstu/gpu/relative_bias_bwd.cuh"
#include "hstu/gpu/scores.cuh"
#include "hstu/sm80/tiles.cuh"

namespace hyperfuse::hstu::cuda {

template <class T, Pass kPass, int kSize>
struct Shared {
  static constexpr int kRowBytes = kSize * sizeof(T);
  static constexpr int kOwnOperands = has_gradient(kPass) ? 2 : 1;
  // A warp's work on a tile is a long chain in fp32. Where there is room, several *teams* of warps
  // share the streamed rows, so that a small batch is not left waiting for its longest sequence.
  static constexpr int kTeams = sizeof(T) == 4 && kSize == 32 ? 4 : 1;
  static constexpr int kOwnRows = kRowBytes * kOwnOperands > 1024 || kTeams > 1 ? 32 : 64;
  static constexpr int kTeamRows =
      kRowBytes >= 512 || (kSize == 128 && kPass == Pass::grad_kv) ? 16 : 32;
  static constexpr int kStreamedRows = kTeams * kTeamRows;
  static constexpr int kSlots = kRowBytes <= 512 ? 2 : 1;
  static constexpr int kTeamThreads = kOwnRows / kWarpRows * gpu::kWarpSize;
  static constexpr int kThreads = kTeams * kTeamThreads;

  Tile<T, kOwnRows, kSize> own[kOwnOperands];
  Tile<T, kStreamedRows, kSize> streamed[kSlots][2];

  // Leaves the total with team 0. The streamed tiles' memory carries the others' sums.
  template <int kCount>
  HF_DEVICE void add_teams(float (&sums)[kCount], int team) {
    using Parts = float[kTeams][kCount][kTeamThreads];
    static_assert(sizeof(Parts) <= sizeof(streamed));
    Parts& parts = *reinterpret_cast<Parts*>(&streamed);
    const unsigned thread = threadIdx.x % kTeamThreads;
    __syncthreads();
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) parts[team][i][thread] = sums[i];
    __syncthreads();
    HF_UNROLL
    for (int i = 0; i < kCount * (kTeams - 1); ++i) {
      if (team == 0) sums[i % kCount] += parts[1 + i / kCount][i % kCount][thread];
    }
  }
};

template <class T, Pass kPass, int kSize, int kRows>
HF_DEVICE void add_tile(Sums<T, kPass, kSize>& sums, Scores<T, kPass, kRows>& pairs,
                        float early_factor, const Tile<T, kRows, kSize>& first,
                        const Tile<T, kRows, kSize>& second) {
  if constexpr (has_weighted(kPass)) add_rows(sums.weighted, pairs.scores, second);
  if constexpr (has_gradient(kPass)) {
    HF_UNROLL
    for (int i = 0; i < kRows / 2; ++i) pairs.upstream[i] *= early_factor;
    add_rows(sums.gradient, pairs.upstream, first);
  }
}

template <class T, Pass kPass, int kSize>
__global__ void __launch_bounds__(Shared<T, kPass, kSize>::kThreads, 1)
    sweep_kernel(const __grid_constant__ Sweep sweep, bool has_extras) {
  using S = Shared<T, kPass, kSize>;
  extern __shared__ __align__(kAlignment) std::byte memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  gpu::await_previous_kernel();

  const Attention& problem = sweep.problem;
  const auto number = static_cast<int>(blockIdx.x / problem.heads);
  const auto head = static_cast<int>(blockIdx.x % problem.heads);
  if (number >= sweep.schedule.state->tiles) return;
  const OwnTile own = sweep.schedule.tiles[number];
  const Sequence& sequence = own.sequence;

  const auto load = [&](auto& tiles, const Side& side, bool of_keys, int first) {
    const int row = (of_keys ? sequence.key_shift : sequence.query_shift) + first;
    HF_UNROLL
    for (int i = 0; i < static_cast<int>(sizeof(tiles) / sizeof(tiles[0])); ++i) {
      const HeadRows& rows = side.operands[i];
      tiles[i].template load<S::kThreads>(rows.at<T>(row, head), rows.row_stride,
                                          {0, sequence.length - first},
                                          i == 0 ? problem.qk_size : problem.v_size);
    }
    ptx::commit_copies();
  };
  Walk<owns_keys(kPass), S::kOwnRows, S::kStreamedRows> walk(problem.masks, own);
  StreamedTile next{};
  const auto load_next = [&](int slot) {
    next = walk.take();
    load(shared.streamed[slot], sweep.streamed, !owns_keys(kPass), next.first);
  };
  load(shared.own, sweep.own, owns_keys(kPass), own.first);
  if constexpr (S::kSlots == 2) load_next(0);

  const int team = gpu::warp_index() * kWarpRows / S::kOwnRows;
  const int warp_row = gpu::warp_index() * kWarpRows % S::kOwnRows;
  const float early_factor = has_gradient(kPass) ? GradientFactors<T>(problem).early : 1;
  Sums<T, kPass, kSize> sums{};
  // NOLINTNEXTLINE(misc-const-correctness): one pass adds to it.
  TimeGradients<S::kTeamRows / 2> time_gradients;
  StreamedTile tile{};
  for (int slot = 0; !tile.is_last; slot = (slot + 1) % S::kSlots) {
    if constexpr (S::kSlots == 1) {
      __syncthreads();
      load_next(0);
    }
    ptx::wait_copies<0>();
    __syncthreads();
    tile = next;
    if (S::kSlots == 2 && !tile.is_last) load_next(1 - slot);
    const LaneCorner corner(own.first + warp_row, tile.first + team * S::kTeamRows);
    if (max(own.first + warp_row, tile.first + team * S::kTeamRows) >= sequence.length) continue;

    const auto owned = [&](int i) -> auto& {
      return shared.own[i].template part<kWarpRows>(warp_row);
    };
    const auto streamed = [&](int i) -> auto& {
      return shared.streamed[slot][i].template part<S::kTeamRows>(team * S::kTeamRows);
    };
    Scores<T, kPass, S::kTeamRows> pairs{};
    add_products(pairs.scores, owned(0), streamed(0), problem.qk_size);
    if constexpr (has_gradient(kPass)) {
      add_products(pairs.upstream, owned(1), streamed(1), problem.v_size);
    }
    const Pairs where{sequence, head, corner, has_extras, tile.edge};
    const SlowTerms<owns_keys(kPass)> terms(problem, where);
    pairs.activate(problem, where, terms);
    if constexpr (kPass == Pass::grad_q) {
      add_relative_gradients(problem, where, terms, pairs.slow_chunks, pairs.upstream,
                             time_gradients);
    }

    add_tile(sums, pairs, early_factor, streamed(0), streamed(1));
  }
  if constexpr (kPass == Pass::grad_q) time_gradients.finish(problem.tables);
  if constexpr (S::kTeams > 1 && has_weighted(kPass)) shared.add_teams(sums.weighted, team);
  if constexpr (S::kTeams > 1 && has_gradient(kPass)) shared.add_teams(sums.gradient, team);
  if (team == 0) sums.store(sweep, own, head, warp_row);
}

template <class T, Pass kPass, int kSize>
void enqueue_sweep(const Attention& problem, Call& call) {
  using S = Shared<T, kPass, kSize>;
  static_assert(sizeof(S) <= gpu::kPortableSharedBytes);
  const Sweep sweep = plan_sweep(problem, kPass, S::kOwnRows, call);
  gpu::Launch{.blocks = std::int64_t{sweep.schedule.capacity} * problem.heads,
              .threads = S::kThreads,
              .shared_bytes = sizeof(S)}
      .enqueue(call, sweep_kernel<T, kPass, kSize>, sweep, extras_of(problem) != Extras::none);
  finish_sweep(sweep, call);
}

}  // namespace hyperfuse::hstu::cuda
