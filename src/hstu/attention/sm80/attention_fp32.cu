// The attention mainloop (hstu/attention/gpu/mainloop.hpp) in exact fp32, for any GPU from sm_80
// on. A block takes one head of an M tile, 16 rows a warp.
#include "gpu/sm80/tile.cuh"
#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/gpu/relative_bias_bwd.cuh"
#include "hstu/attention/gpu/scores.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

using namespace gpu::sm80;
using T = float;

template <Pass kPass, int kHeadDim>
struct SharedStorage {
  static constexpr int kRowBytes = kHeadDim * sizeof(T);
  static constexpr int kMOperands = has_ds_gemm(kPass) ? 2 : 1;
  // A tile is a long dependent chain. Where shared memory allows, the N tile is split among
  // several groups of warps, which shortens the longest block of a small batch.
  static constexpr int kWarpSplits = kHeadDim == 32 ? 4 : 1;
  static constexpr int kBlockM = kRowBytes * kMOperands > 1024 || kWarpSplits > 1 ? 32 : 64;
  static constexpr int kWarpBlockN = kRowBytes >= 512 ? 16 : 32;
  static constexpr int kBlockN = kWarpSplits * kWarpBlockN;
  static constexpr int kStages = kRowBytes <= 512 ? 2 : 1;
  static constexpr int kSplitThreads = kBlockM / kWarpRows * gpu::kWarpSize;
  static constexpr int kThreads = kWarpSplits * kSplitThreads;
  // A KV pass has no registers for a copy.
  using MTileOrReference = std::conditional_t<is_kv_pass(kPass), const MTile&, MTile>;

  Tile<T, kBlockM, kHeadDim> q[kMOperands];
  Tile<T, kBlockN, kHeadDim> kv[kStages][2];

  // Adds the other splits' accumulators to split 0's, through the memory of the K and V stages.
  template <int kCount>
  HF_DEVICE void reduce_warp_splits(float (&sums)[kCount], int warp_split) {
    using Parts = float[kWarpSplits][kCount][kSplitThreads];
    static_assert(sizeof(Parts) <= sizeof(kv));
    Parts& parts = *reinterpret_cast<Parts*>(&kv);
    const unsigned thread = threadIdx.x % kSplitThreads;
    __syncthreads();
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) parts[warp_split][i][thread] = sums[i];
    __syncthreads();
    HF_UNROLL
    for (int i = 0; i < kCount * (kWarpSplits - 1); ++i) {
      if (warp_split == 0) sums[i % kCount] += parts[1 + i / kCount][i % kCount][thread];
    }
  }
};

template <Pass kPass, int kHeadDim, int kRows>
HF_DEVICE void add_tile(Accumulators<T, kPass, kHeadDim>& sums,
                        const Scores<T, kPass, kRows>& scores,
                        const Tile<T, kRows, kHeadDim>& k_tile,
                        const Tile<T, kRows, kHeadDim>& v_tile) {
  if constexpr (has_pv_gemm(kPass)) gemm_pv<OperandA<T>>(sums.pv, scores.s, v_tile);
  if constexpr (has_ds_gemm(kPass)) gemm_pv<OperandA<T>>(sums.dqk, scores.dp, k_tile);
}

template <Pass kPass, int kHeadDim>
__global__ void __launch_bounds__(SharedStorage<kPass, kHeadDim>::kThreads, 1)
    fp32_kernel(const __grid_constant__ MainloopParams mainloop, bool has_bias) {
  using S = SharedStorage<kPass, kHeadDim>;
  extern __shared__ __align__(kAlignment) std::byte memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  ptx::pdl_wait_and_trigger();

  const GpuAttentionParams& problem = mainloop.problem;
  const auto number = static_cast<int>(blockIdx.x / mainloop.m.heads);
  const auto head = static_cast<int>(blockIdx.x % mainloop.m.heads);
  if (number >= mainloop.schedule.state->tiles) return;
  const typename S::MTileOrReference m_tile = mainloop.schedule.tiles[number];
  const Sequence& sequence = m_tile.sequence;

  const auto load = [&](auto& tiles, const Operands& side, bool of_keys, int first, int of_head) {
    const int row = (of_keys ? sequence.k_row_offset : sequence.q_row_offset) + first;
    HF_UNROLL
    for (int i = 0; i < static_cast<int>(sizeof(tiles) / sizeof(tiles[0])); ++i) {
      const HeadRows& rows = side.operands[i];
      tiles[i].template load<S::kThreads>(rows.at<T>(row, of_head), rows.row_stride,
                                          {0, sequence.length - first},
                                          i == 0 ? problem.qk_size : problem.v_size);
    }
    ptx::cp_async_commit();
  };
  BlockRange<is_kv_pass(kPass), S::kBlockM, S::kBlockN> block_range(
      problem.masks, m_tile, mainloop.schedule.block_mask(number),
      problem.heads_per_kv_head.divisor());
  const auto n_head = [&](NTile tile) {
    return n_head_of<is_kv_pass(kPass)>(problem, head, tile.sharer);
  };
  NTile next{};
  const auto load_next = [&](int stage) {
    next = block_range.next(mainloop.schedule.block_mask(number));
    load(shared.kv[stage], mainloop.n, !is_kv_pass(kPass), next.first, n_head(next));
  };
  load(shared.q, mainloop.m, is_kv_pass(kPass), m_tile.first, head);
  if constexpr (S::kStages == 2) load_next(0);

  const int warp_split = gpu::warp_index() * kWarpRows / S::kBlockM;
  const int warp_row = gpu::warp_index() * kWarpRows % S::kBlockM;
  Accumulators<T, kPass, kHeadDim> sums{};
  // NOLINTNEXTLINE(misc-const-correctness): one pass adds to it.
  TimeGradients<S::kWarpBlockN / 2> time_gradients;
  NTile tile{};
  for (int stage = 0; !tile.is_last; stage = (stage + 1) % S::kStages) {
    if constexpr (S::kStages == 1) {
      __syncthreads();
      load_next(0);
    }
    ptx::cp_async_wait<0>();
    __syncthreads();
    tile = next;
    if (S::kStages == 2 && !tile.is_last) load_next(1 - stage);
    const FragmentCoord coord(m_tile.first + warp_row, tile.first + warp_split * S::kWarpBlockN);
    if (max(m_tile.first + warp_row, tile.first + warp_split * S::kWarpBlockN) >= sequence.length)
      continue;

    const auto q_rows = [&](int i) -> auto& {
      return shared.q[i].template part<kWarpRows>(warp_row);
    };
    const auto kv_rows = [&](int i) -> auto& {
      return shared.kv[stage][i].template part<S::kWarpBlockN>(warp_split * S::kWarpBlockN);
    };
    Scores<T, kPass, S::kWarpBlockN> scores{};
    gemm_qk<OperandA<T>>(scores.s, q_rows(0), kv_rows(0), problem.qk_size);
    if constexpr (has_ds_gemm(kPass)) {
      gemm_qk<OperandA<T>>(scores.dp, q_rows(1), kv_rows(1), problem.v_size);
    }
    // Masks and biases read the sequence again: keeping all of it would spill registers.
    const Fragment fragment{mainloop.schedule.tiles[number].sequence,
                            is_kv_pass(kPass) ? n_head(tile) : head,
                            coord,
                            has_bias,
                            tile.mask_mode,
                            tile.has_key_ranges};
    const GenericBias<is_kv_pass(kPass)> bias(problem, fragment);
    scores.activate(problem, fragment, bias);
    if constexpr (kPass == Pass::grad_q) {
      add_relative_gradients(problem, fragment, bias, scores.generic_chunks, scores.dp,
                             time_gradients);
    }

    add_tile(sums, scores, kv_rows(0), kv_rows(1));
  }
  if constexpr (kPass == Pass::grad_q) time_gradients.finish(problem.tables);
  if constexpr (S::kWarpSplits > 1 && has_pv_gemm(kPass))
    shared.reduce_warp_splits(sums.pv, warp_split);
  if constexpr (S::kWarpSplits > 1 && has_ds_gemm(kPass))
    shared.reduce_warp_splits(sums.dqk, warp_split);
  if (warp_split == 0) sums.store(problem, mainloop.split_kv, m_tile, head, warp_row);
}

template <Pass kPass, int kHeadDim>
void enqueue_pass(const GpuAttentionParams& problem, Call& call) {
  using S = SharedStorage<kPass, kHeadDim>;
  static_assert(sizeof(S) <= gpu::kPortableSharedBytes);
  const MainloopParams mainloop = plan_pass(problem, kPass, S::kBlockM, S::kBlockN, call);
  gpu::Launch{.blocks = std::int64_t{mainloop.schedule.capacity} * mainloop.m.heads,
              .threads = S::kThreads,
              .shared_bytes = sizeof(S)}
      .enqueue(call, fp32_kernel<kPass, kHeadDim>, mainloop,
               bias_mode_of(problem) != BiasMode::none);
  finish_pass(mainloop, call);
}

}  // namespace

void attend_in_fp32(const GpuAttentionParams& problem, Call& call) {
  with_padded_head_size(problem, [&]<int kHeadDim>() {
    const auto enqueue = [&]<Pass kPass>() { enqueue_pass<kPass, kHeadDim>(problem, call); };
    if (!problem.is_backward) return enqueue.template operator()<Pass::out>();
    for_backward_passes<Backend::cuda, kHeadDim, BiasMode::dense>(enqueue);
  });
}

}  // namespace hyperfuse::hstu::sm80
