// The mainloop of hstu/attention/gpu/mainloop.hpp with a dense bias that TMA loads beside K and V.
// The dQ pass also stores the bias's gradient.
//
// The bias is most of the bytes, so memory sets the time, and a consumer needs no overlap of its
// own.
#include <algorithm>
#include <functional>

#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/sm90/work_tile.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

constexpr int kBlockN = 64;
constexpr int kElements = kBlockN / 2;  // A lane's share of a tile.
constexpr int kPvSteps = kBlockN / kMmaK;

template <Pass kPass, int kHeadDim>
struct SharedStorage {
  static constexpr int kMOperands = has_ds_gemm(kPass) ? 2 : 1;
  using MRows = Tile<kBlockM, kHeadDim>;
  using NRows = Tile<kBlockN, kHeadDim>;
  using BiasTile = Tile<kWarpgroupRows, kBlockN>;  // One consumer's: [queries, keys] in every pass.

  struct Stage {
    NRows rows[2];
    BiasTile bias[kConsumers];
  };

  static constexpr int kMStages = kMOperands * kHeadDim > 128 ? 1 : 2;
  static constexpr int kStages =
      (224 * 1024 - kMStages * kMOperands * sizeof(MRows)) / sizeof(Stage);

  MRows m_stages[kMStages][kMOperands];
  Stage stages[kStages];
  WorkTile work_tiles[kMStages];
  NTile n_tiles[kStages];
  unsigned consumers[kStages];  // A bit for each that sees any of the tile.
  Pipeline<kMStages> pipeline_m;
  Pipeline<kStages> pipeline_n;
};

struct Params {
  CUtensorMap tma_m[2], tma_n[2], tma_bias;
  MainloopParams mainloop;
  bool stores_grad_bias;
};

// Whether a consumer, whose rows start at `first_m`, sees any of an N tile.
template <bool kIsKvPass>
HF_DEVICE bool sees(const AttentionParams& problem, const Sequence& sequence, int first_m,
                    int first_n) {
  const Range rows{first_m, min(first_m + kWarpgroupRows, sequence.length)};
  return rows.size() > 0 &&
         visible_n_ranges<kIsKvPass>(problem.visibility(sequence), rows).next(first_n) <
             min(first_n + kBlockN, sequence.length);
}

template <Pass kPass, int kHeadDim>
HF_DEVICE void produce(const Params& params, SharedStorage<kPass, kHeadDim>& shared) {
  using S = SharedStorage<kPass, kHeadDim>;
  constexpr bool kIsKvPass = is_kv_pass(kPass);
  const GpuAttentionParams& problem = params.mainloop.problem;
  const Schedule& schedule = params.mainloop.schedule;
  const int total = schedule.state->tiles * problem.heads;
  unsigned m_count = 0;
  unsigned n_count = 0;
  for (auto number = static_cast<int>(blockIdx.x); number < total; ++m_count) {
    const WorkTile work{schedule.tiles[number / problem.heads], number % problem.heads};
    const Sequence& sequence = work.m_tile.sequence;
    const auto load = [&](auto& rows, const CUtensorMap& map, int first, ptx::Barrier& loaded) {
      rows.load(map, sequence.k_row_offset + first, sequence.length - first, work.head, loaded);
    };
    BlockRange<kIsKvPass, kBlockM, kBlockN> block_range(problem.masks, work.m_tile);
    NTile tile{};
    for (bool is_first = true; !tile.is_last; is_first = false, ++n_count) {
      tile = block_range.next();
      if (tile.is_last)
        number = static_cast<int>(gridDim.x) + atomicAdd(&schedule.state->work_tiles_taken, 1);
      // Each consumer that sees the N tile gets its part of the bias, and then K and V follow.
      shared.pipeline_n.producer_acquire(n_count);
      const unsigned index = shared.pipeline_n.stage(n_count);
      ptx::Barrier& loaded = shared.pipeline_n.full_barrier(n_count);
      unsigned consumers = 0;
      HF_NO_UNROLL
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const int first_m = work.m_tile.first + consumer * kWarpgroupRows;
        if (!sees<kIsKvPass>(problem, sequence, first_m, tile.first)) continue;
        consumers |= 1U << consumer;
        loaded.expect_tx(sizeof(typename S::BiasTile));
        ptx::tma_load(&shared.stages[index].bias[consumer], params.tma_bias,
                      {kIsKvPass ? first_m : tile.first, kIsKvPass ? tile.first : first_m,
                       problem.bias.head_stride == 0 ? 0 : work.head,
                       problem.bias.sequence_stride == 0 ? 0 : sequence.index, 0},
                      loaded);
      }
      shared.n_tiles[index] = tile;
      shared.consumers[index] = consumers;
      HF_UNROLL
      for (int i = 0; i < 2; ++i)
        load(shared.stages[index].rows[i], params.tma_n[i], tile.first, loaded);
      if (!is_first) continue;
      // After the first N tile, since an M stage is free only once its work tile is done.
      shared.pipeline_m.producer_acquire(m_count);
      shared.work_tiles[m_count % S::kMStages] = work;
      HF_UNROLL
      for (int i = 0; i < S::kMOperands; ++i) {
        load(shared.m_stages[m_count % S::kMStages][i], params.tma_m[i], work.m_tile.first,
             shared.pipeline_m.full_barrier(m_count));
      }
    }
  }
  // Tells the consumers that the schedule has ended.
  shared.pipeline_m.producer_acquire(m_count);
  shared.work_tiles[m_count % S::kMStages].head = WorkTile::kNoHead;
  for (int i = 0; i < S::kMOperands; ++i) shared.pipeline_m.full_barrier(m_count).arrive();
}

// ldmatrix loads a 16 x 16 block as four words: upper left, lower left, upper right, lower right.
// Element i of the lane's 8 is in this one. Transposing swaps the two off the diagonal.
template <bool kIsTransposed>
HF_DEVICE constexpr int word_of(int i) {
  return kIsTransposed ? i / 4 + 2 * half_of(i) : i / 2;
}

// Turns the products into SiLU's arguments. `warp_row` counts within the warpgroup.
template <class T, bool kIsKvPass>
HF_DEVICE void add_bias(float (&s)[kElements], const AttentionParams& problem,
                        const Tile<kWarpgroupRows, kBlockN>& bias, int warp_row) {
  const float alpha = problem.alpha.as<float>() * Silu<T>::kUnit;
  const float factor = bias_factor<T>(problem);
  HF_UNROLL
  for (int step = 0; step < kPvSteps; ++step) {
    std::uint32_t words[4];
    if constexpr (kIsKvPass) {
      ptx::ldmatrix_transposed(words, bias.block_address(step * kMmaK, warp_row));
    } else {
      ptx::ldmatrix(words, bias.block_address(warp_row, step * kMmaK));
    }
    HF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int word = word_of<kIsKvPass>(i);
      s[8 * step + i] = fmaf(s[8 * step + i], alpha, factor * gpu::unpack<T>(words[word], i % 2));
    }
  }
}

template <class T>
HF_DEVICE T* grad_bias_at(const AttentionParams& problem, int sequence, int head, int query,
                          int key) {
  const BiasGradient& grad = problem.grad_bias;
  return grad.values.as<T>() +
         ((std::int64_t{sequence} * grad.heads + head) * grad.size + query) * grad.size + key;
}

// One consumer's part of one N tile.
template <class T, Pass kPass, int kHeadDim>
HF_DEVICE void add_tile(Accumulators<T, kPass, kHeadDim>& sums, const Params& params,
                        const WorkTile& work, const auto& m_rows, const auto& stage, NTile tile,
                        int warp) {
  constexpr bool kIsKvPass = is_kv_pass(kPass);
  const GpuAttentionParams& problem = params.mainloop.problem;
  const Sequence& sequence = work.m_tile.sequence;
  const int consumer = warp / 4;
  // S = Q K^T, and dP = dO V^T.
  float s[kElements];
  float dp[kElements];
  ptx::wgmma_fence();
  issue_qk_gemm<T>(s, m_rows[0], consumer * kWarpgroupRows, stage.rows[0]);
  if constexpr (has_ds_gemm(kPass))
    issue_qk_gemm<T>(dp, m_rows[1], consumer * kWarpgroupRows, stage.rows[1]);
  ptx::wgmma_commit();
  const int first_m = work.m_tile.first + warp * kWarpRows;
  const FragmentCoord coord(first_m, tile.first);
  // Past the sequence's end the bias may hold anything, so those tiles need the exact mask.
  const bool passes_end = max(first_m + kWarpRows, tile.first + kBlockN) > sequence.length;
  ptx::wgmma_wait<0>();
  ptx::fence_operand(s);
  if constexpr (has_ds_gemm(kPass)) ptx::fence_operand(dp);

  // The bias and the mask, and then P and dS as A operands.
  add_bias<T, kIsKvPass>(s, problem, stage.bias[consumer], warp % 4 * kWarpRows);
  if (passes_end || tile.mask_mode != MaskMode::none) {
    const MaskBits mask = MaskBits::of<kIsKvPass, kBlockN>(
        problem, {sequence, work.head, coord, passes_end, tile.mask_mode});
    HF_UNROLL
    for (int i = 0; i < kElements; ++i) s[i] = mask[i] ? s[i] : kMaskedScore;
  }
  const float early_factor = has_ds_gemm(kPass) ? GradientFactors<T>(problem).early : 1;
  std::uint32_t p[kPvSteps][4];
  std::uint32_t ds[kPvSteps][4];
  HF_UNROLL
  for (int i = 0; i < kElements; i += 2) {
    const Silu<T> first(s[i], has_ds_gemm(kPass) ? dp[i] : 0);
    const Silu<T> second(s[i + 1], has_ds_gemm(kPass) ? dp[i + 1] : 0);
    p[step_of(i)][a_word_of(i)] = gpu::pack<T>(first.value, second.value);
    ds[step_of(i)][a_word_of(i)] = gpu::pack<T>(early_factor * first.ds, early_factor * second.ds);
    dp[i] = first.ds;
    dp[i + 1] = second.ds;
  }
  if constexpr (has_pv_gemm(kPass)) ptx::fence_operand(p);
  if constexpr (has_ds_gemm(kPass)) ptx::fence_operand(ds);

  // The second GEMMs. The bias's gradient is stored while they run.
  ptx::wgmma_fence();
  if constexpr (has_pv_gemm(kPass)) issue_pv_gemm<T>(sums.pv, p, stage.rows[1]);
  if constexpr (has_ds_gemm(kPass)) issue_pv_gemm<T>(sums.dqk, ds, stage.rows[0]);
  ptx::wgmma_commit();
  if (kPass == Pass::grad_q && params.stores_grad_bias) {
    const auto size = static_cast<int>(problem.grad_bias.size);
    const float factor = GradientFactors<T>(problem).scale * bias_factor<T>(problem);
    store_runs(dp, {factor, factor},
               LaneRows<T>{grad_bias_at<T>(problem, sequence.index, work.head, coord.m, tile.first),
                           8 * std::int64_t{size}, size - coord.m, size - tile.first});
  }
  ptx::wgmma_wait<0>();
  if constexpr (has_pv_gemm(kPass)) ptx::fence_operand(sums.pv);
  if constexpr (has_ds_gemm(kPass)) ptx::fence_operand(sums.dqk);
}

template <class T, Pass kPass, int kHeadDim>
HF_DEVICE void consume(const Params& params, SharedStorage<kPass, kHeadDim>& shared, int warp) {
  unsigned n_count = 0;
  for (unsigned m_count = 0;; ++m_count) {
    shared.pipeline_m.consumer_wait(m_count);
    const WorkTile& work = shared.work_tiles[shared.pipeline_m.stage(m_count)];
    if (gpu::warp_any(work.head == WorkTile::kNoHead)) return;
    Accumulators<T, kPass, kHeadDim> sums{};
    HF_NO_UNROLL
    for (bool is_last = false; !is_last; ++n_count) {
      shared.pipeline_n.consumer_wait(n_count);
      const unsigned index = shared.pipeline_n.stage(n_count);
      const NTile tile = shared.n_tiles[index];
      is_last = gpu::warp_any(tile.is_last);
      if (gpu::warp_any((shared.consumers[index] >> warp / 4 & 1U) != 0)) {
        add_tile(sums, params, work, shared.m_stages[shared.pipeline_m.stage(m_count)],
                 shared.stages[index], tile, warp);
      }
      shared.pipeline_n.consumer_release(n_count);
    }
    const WorkTile done = work;
    shared.pipeline_m.consumer_release(m_count);
    sums.store(params.mainloop.problem, {},
               {done.m_tile.sequence, done.m_tile.first, MTile::kNoSplit}, done.head,
               warp * kWarpRows);
  }
}

template <class T, Pass kPass, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1)
    dense_bias_kernel(const __grid_constant__ Params params) {
  using S = SharedStorage<kPass, kHeadDim>;
  constexpr int kProducerRegisters = kPass == Pass::grad_kv && kHeadDim == 128 ? 56 : 88;
  extern __shared__ __align__(1024) std::byte memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  const int warp = gpu::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.pipeline_m.init(S::kMOperands);
    shared.pipeline_n.init(2);
    for (int i = 0; i < S::kMOperands; ++i) ptx::prefetch_tensor_map(params.tma_m[i]);
    for (const CUtensorMap& map : params.tma_n) ptx::prefetch_tensor_map(map);
    ptx::prefetch_tensor_map(params.tma_bias);
  }
  ptx::fence_barrier_init();
  __syncthreads();
  ptx::pdl_wait_and_trigger();
  if (warp < kConsumerWarps) {
    ptx::warpgroup_reg_alloc<(kRegistersOfWarpgroups - kProducerRegisters) / kConsumers>();
    consume<T>(params, shared, warp);
  } else {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kConsumerWarps && ptx::elect_one()) produce(params, shared);
  }
}

constexpr int kZeroThreads = 256;

// Zeroes the tiles of the gradient that no consumer stores. A block takes one consumer's rows.
template <class T>
__global__ void __launch_bounds__(kZeroThreads)
    zero_unseen_kernel(const __grid_constant__ AttentionParams problem,
                       const ScheduleState* schedule) {
  const auto size = static_cast<int>(problem.grad_bias.size);
  const unsigned bands = ceil_div(size, kWarpgroupRows);
  const auto first_m = static_cast<int>(blockIdx.x % bands * kWarpgroupRows);
  const auto matrix = static_cast<int>(blockIdx.x / bands);
  ptx::pdl_wait_and_trigger();
  Sequence sequence{};
  // Bad offsets leave the schedule empty.
  const bool is_scheduled =
      schedule->tiles > 0 &&
      problem.batch.read_as<false>(matrix / problem.heads, sequence) == SequenceError::none;
  for (auto key = static_cast<int>(gpu::lane_index() * kRun<T>); key < size;
       key += gpu::kWarpSize * kRun<T>) {
    if (is_scheduled && sees<false>(problem, sequence, first_m, key / kBlockN * kBlockN)) continue;
    for (int query = first_m + static_cast<int>(threadIdx.x / gpu::kWarpSize);
         query < min(first_m + kWarpgroupRows, size); query += kZeroThreads / gpu::kWarpSize) {
      gpu::store(
          grad_bias_at<T>(problem, matrix / problem.heads, matrix % problem.heads, query, key),
          gpu::Vector<T, kRun<T>>{});
    }
  }
}

template <class T, Pass kPass, int kHeadDim>
void launch_pass(const MainloopParams& mainloop, void* stream) {
  using S = SharedStorage<kPass, kHeadDim>;
  static_assert(sizeof(S) <= kMaxSharedBytes);
  const GpuAttentionParams& problem = mainloop.problem;
  const DenseMatrices& bias = problem.bias;
  Params params{.tma_m = {},
                .tma_n = {},
                .tma_bias = gpu::make_matrices_map(
                    {bias.data, problem.batch.sequences, problem.heads, problem.batch.longest,
                     bias.sequence_stride, bias.head_stride, bias.query_stride},
                    kWarpgroupRows),
                .mainloop = mainloop,
                .stores_grad_bias = stores_grad_bias(problem)};
  for (int i = 0; i < 2; ++i) {
    if (i < S::kMOperands) params.tma_m[i] = S::MRows::map_of(jagged_rows(problem, mainloop.m, i));
    params.tma_n[i] = S::NRows::map_of(jagged_rows(problem, mainloop.n, i));
  }
  gpu::Launch{.blocks = std::min(mainloop.schedule.capacity * problem.heads,
                                 gpu::current_device_info().multiprocessors),
              .threads = kThreads,
              .shared_bytes = sizeof(S)}
      .now(stream, dense_bias_kernel<T, kPass, kHeadDim>, params);
}

template <class T, Pass kPass, int kHeadDim>
void enqueue_pass(const GpuAttentionParams& problem, Call& call) {
  const MainloopParams mainloop = plan_pass(problem, kPass, kBlockM, kBlockN, call);
  call.enqueue(std::bind_front(launch_pass<T, kPass, kHeadDim>, mainloop));
  if (kPass != Pass::grad_q || !stores_grad_bias(problem)) return;
  const std::int64_t matrices = std::int64_t{problem.batch.sequences} * problem.heads;
  gpu::Launch{.blocks = matrices * ceil_div(problem.grad_bias.size, kWarpgroupRows),
              .threads = kZeroThreads}
      .enqueue(call, zero_unseen_kernel<T>, problem, mainloop.schedule.state);
}

}  // namespace

void attend_with_dense_bias(const GpuAttentionParams& problem, Call& call) {
  with_types<Backend::sm90>(problem, [&]<class T, int kHeadDim>() {
    if constexpr (kHeadDim <= 128) {
      if (!problem.is_backward) return enqueue_pass<T, Pass::out, kHeadDim>(problem, call);
      enqueue_pass<T, Pass::grad_q, kHeadDim>(problem, call);
      enqueue_pass<T, Pass::grad_kv, kHeadDim>(problem, call);
    }
  });
}

}  // namespace hyperfuse::hstu::sm90
