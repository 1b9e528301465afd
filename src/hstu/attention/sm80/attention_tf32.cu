// The attention mainloop (hstu/attention/gpu/mainloop.hpp) for fp32 that may be rounded to tf32.
//
// A block takes an M tile of as many heads as have 64 columns, 16 rows a warp. The heads share each
// tile's mask and bias, and the reduction of the bias's gradients. Small models wait for the host,
// so one kernel prepares everything, and one more runs both passes of the backward.
#include <algorithm>

#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/gpu/relative_bias_bwd.cuh"
#include "hstu/attention/gpu/scheduler.cuh"
#include "hstu/attention/gpu/tables.cuh"
#include "hstu/attention/sm80/tf32_tile.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

constexpr int kBlockM = kTf32Threads / gpu::kWarpSize * kWarpRows;
constexpr int kBlockN = 32;
constexpr int kElements = kBlockN / 2;  // A lane's share of a tile.
constexpr Tiling kTiling{
    .is_kv_pass = false, .rows = kBlockM, .columns = kBlockN, .split_queries = 0};

template <int kHeadDimension, bool kBackward>
struct SharedStorage {
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kIsBackward = kBackward;
  static constexpr int kHeads = larger(64 / kHeadDim, 1);
  static constexpr int kMOperands = kIsBackward ? 2 : 1;
  // With one stage, the multiprocessor's other block works during the loads.
  static constexpr int kStages = kHeadDim == 128 ? 1 : 2;
  static constexpr int kResidentBlocks = kHeadDim == 128 || kIsBackward ? 2 : 3;
  static constexpr bool kKeepsM = kHeadDim < 128 || !kIsBackward;  // In registers.
  using NRows = Tf32Tile<kBlockN, kHeadDim, kHeads>;

  Tf32Tile<kBlockM, kHeadDim, kHeads> m[kMOperands];
  NRows n[kStages][2];
};

struct Results {
  PaddedResult all[3];
};

__global__ void __launch_bounds__(scheduler::kThreads, 1)
    prepare_kernel(const __grid_constant__ GpuAttentionParams problem,
                   const __grid_constant__ TableInputs inputs, const Schedule schedule,
                   int interleaved_tiles, const Results results, const ErrorSink errors) {
  using namespace scheduler;
  ptx::pdl_wait_and_trigger();
  problem.tables.time_sums.clear();
  problem.tables.position_sums.clear();
  if (blockIdx.x == 0)
    return list_tiles<false>(problem.batch, Tiling{kTiling}, schedule, {}, interleaved_tiles);
  for (auto i = static_cast<int>((blockIdx.x - 1) * kThreads + threadIdx.x); i < inputs.entries;
       i += kPaddingBlocks * kThreads)
    write_tables(problem, inputs, i);
  fill_rows_without_tiles<false>(problem.batch, false, errors, results.all[0], results.all[1],
                                 results.all[2]);
}

// One pass for one M tile.
template <class S, Pass kPass>
class Mainloop {
  static constexpr bool kIsKvPass = is_kv_pass(kPass);
  static constexpr int kSteps = S::kHeadDim / kTf32Step;
  static constexpr int kFragments = S::kHeads * kSteps;  // Of an operand of M, head by head.

 public:
  HF_DEVICE Mainloop(const GpuAttentionParams& problem, S& shared, const Sequence& sequence,
                     int first, int first_head)
      : problem_(problem),
        shared_(shared),
        sequence_(sequence),
        first_(first),
        first_head_(first_head) {}

  HF_DEVICE void run() {
    BlockRange<kIsKvPass, kBlockM, kBlockN> block_range(problem_.masks,
                                                        {sequence_, first_, MTile::kNoSplit});
    NTile next{};
    const auto load_next = [&](int stage) {
      next = block_range.next();
      load(shared_.n[stage], !kIsKvPass, next.first);
    };
    load(shared_.m, kIsKvPass, first_);
    load_next(0);
    wait_for(shared_.m);
    if constexpr (S::kKeepsM) {
      HF_UNROLL
      for (int i = 0; i < S::kMOperands * kFragments; ++i) load_m(m_[i], i);
    }
    HF_NO_UNROLL
    for (int stage = 0;; stage = (stage + 1) % S::kStages) {
      wait_for(shared_.n[stage]);
      const NTile tile = next;
      if (S::kStages == 2 && !tile.is_last) load_next(1 - stage);
      if (is_seen(tile)) add_tile(tile, shared_.n[stage]);
      if (tile.is_last) break;
      if constexpr (S::kStages == 1) {
        __syncthreads();
        load_next(0);
      }
    }
    if constexpr (kPass == Pass::grad_q) time_gradients_.finish(problem_.tables);
    store();
  }

 private:
  static HF_DEVICE int warp_row() {
    return static_cast<int>(threadIdx.x / gpu::kWarpSize) * kWarpRows;
  }

  template <class Tile, int kCount>
  HF_DEVICE void load(Tile (&tiles)[kCount], bool of_keys, int first) const {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const HeadRows& of_queries = i == 0 ? problem_.q : problem_.grad_out;
      tiles[i].load(of_keys ? (i == 0 ? problem_.k : problem_.v) : of_queries,
                    sequence_.k_row_offset + first, sequence_.length - first,
                    {first_head_, problem_.heads}, i == 0 ? problem_.qk_size : problem_.v_size);
    }
    ptx::cp_async_commit();
  }

  HF_DEVICE void load_m(std::uint32_t (&words)[4], int i) const {
    shared_.m[i / kFragments].load_a(words, warp_row(), i % kFragments / kSteps, i % kSteps);
  }

  static HF_DEVICE void wait_for(auto& tiles) {
    ptx::cp_async_wait<0>();
    HF_UNROLL
    for (auto& tile : tiles) tile.round();
    __syncthreads();
  }

  // Whether any of the warp's rows may meet any of the tile's.
  HF_DEVICE bool is_seen(NTile tile) const {
    const int first = first_ + warp_row();
    const bool is_past_diagonal =
        kIsKvPass ? tile.first + kBlockN <= first : tile.first >= first + kWarpRows;
    return gpu::warp_any(first < sequence_.length &&
                         !(tile.mask_mode == MaskMode::causal && is_past_diagonal));
  }

  HF_DEVICE void add_tile(NTile tile, const typename S::NRows (&rows)[2]) {
    const FragmentCoord coord(first_ + warp_row(), tile.first);
    const Fragment fragment{sequence_, 0, coord, static_cast<bool>(problem_.relative),
                            tile.mask_mode};
    const GenericBias<kIsKvPass> bias(problem_, fragment);

    // The arguments that a score of 0 would have.
    float terms[kElements] = {};
    int buckets[kElements] = {};
    bias.add_generic_positions(terms);
    if (bias.generic_chunks() != 0) {
      bias.times().find_buckets(buckets, 0);
      HF_UNROLL
      for (int i = 0; i < kElements; ++i)
        terms[i] += __ldg(problem_.tables.time_weights + buckets[i]);
    }
    MaskBits mask = MaskBits::all();
    if (tile.mask_mode != MaskMode::none)
      mask =
          MaskBits::of<kIsKvPass, kBlockN>(problem_, {sequence_, 0, coord, false, tile.mask_mode});

    float ds_of_heads[kElements] = {};
    HF_UNROLL
    for (int head = 0; head < S::kHeads; ++head) {
      if (head > 0 && first_head_ + head >= problem_.heads) break;
      float s[kElements] = {};
      float dp[kElements] = {};
      multiply(s, dp, rows, head);
      HF_UNROLL
      for (int i = 0; i < kElements; ++i) s[i] = fmaf(s[i], problem_.alpha.as<float>(), terms[i]);
      if (tile.mask_mode != MaskMode::none) {
        HF_UNROLL
        for (int i = 0; i < kElements; ++i) s[i] = mask[i] ? s[i] : kMaskedScore;
      }
      HF_UNROLL
      for (int i = 0; i < kElements; ++i) {
        const Silu<float> silu(s[i], dp[i]);
        s[i] = silu.value;
        dp[i] = silu.ds;
        ds_of_heads[i] = head == 0 ? silu.ds : ds_of_heads[i] + silu.ds;
      }
      if constexpr (has_pv_gemm(kPass)) rows[1].gemm_pv(sums_[head].pv, s, head);
      if constexpr (has_ds_gemm(kPass)) rows[0].gemm_pv(sums_[head].dqk, dp, head);
    }
    if constexpr (kPass == Pass::grad_q) {
      if (problem_.tables.time_sums)
        time_gradients_.add_to_buckets(problem_.tables, buckets, ds_of_heads);
      add_relative_gradients(problem_, fragment, bias, 0, ds_of_heads, time_gradients_);
    }
  }

  HF_DEVICE void multiply(float (&s)[kElements], float (&dp)[kElements],
                          const typename S::NRows (&rows)[2], int head) {
    HF_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      HF_UNROLL
      for (int operand = 0; operand < S::kMOperands; ++operand) {
        const int i = operand * kFragments + head * kSteps + step;
        if (!S::kKeepsM) load_m(m_[0], i);
        rows[operand].qk_step(operand == 0 ? s : dp, m_[S::kKeepsM ? i : 0], head, step);
      }
    }
  }

  HF_DEVICE void store() const {
    const int position = first_ + warp_row() + first_lane_row();
    const int row = sequence_.k_row_offset + position;
    const int rows_left = sequence_.length - position;
    const GradientFactors<float> factors(problem_);
    const RowScales scales(problem_.scale, row, rows_left);
    HF_UNROLL
    for (int head = 0; head < S::kHeads; ++head) {
      if (first_head_ + head >= problem_.heads) break;
      const auto rows_of = [&](OutputRows result, int width) {
        return LaneRows<float>{
            AttentionParams::row_of<float>(result, width, row, first_head_ + head),
            8 * result.stride, rows_left, width};
      };
      if constexpr (has_pv_gemm(kPass))
        store_head(sums_[head].pv, scales.values,
                   rows_of(pv_result(problem_, kPass), problem_.v_size));
      if constexpr (has_ds_gemm(kPass)) {
        store_head(sums_[head].dqk, {factors.late, factors.late},
                   rows_of(dqk_result(problem_, kPass), problem_.qk_size));
      }
    }
  }

  static HF_DEVICE void store_head(const float (&sums)[S::kHeadDim / 2], const float (&factors)[2],
                                   const LaneRows<float>& rows) {
    constexpr int kRun = S::NRows::kRun;
    const bool has_runs = InputRows{{rows.first}, rows.to_second | rows.width}.is_aligned_to(
        kRun * sizeof(float), sizeof(float));
    HF_UNROLL
    for (int run = 0; run < S::kHeadDim / 2 / kRun; ++run) {
      const int first = run / 4 * 4 * kRun + run % 4;  // Its elements are 4 apart.
      const int half = half_of(first);
      const int column = S::NRows::column_of_sum(first);
      const int left = 8 * half < rows.rows_left ? rows.width - column : 0;
      float* target = rows.first + half * rows.to_second + column;
      float values[kRun];
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = factors[half] * sums[first + 4 * i];
      gpu::store_if(has_runs && left > 0, target, gpu::Vector<float, kRun>::rounded(values));
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (!has_runs && i < left) target[i] = values[i];
      }
    }
  }

  const GpuAttentionParams& problem_;
  S& shared_;
  const Sequence& sequence_;
  int first_, first_head_;
  std::uint32_t m_[S::kKeepsM ? S::kMOperands * kFragments : 1][4] = {};
  Accumulators<float, kPass, S::kHeadDim> sums_[S::kHeads] = {};
  TimeGradients<kElements> time_gradients_;
};

// The head group changes fastest, then the pass, then the tile.
template <class S>
__global__ void __launch_bounds__(kTf32Threads, S::kResidentBlocks)
    attention_tf32_kernel(const __grid_constant__ GpuAttentionParams problem,
                          const Schedule schedule) {
  extern __shared__ __align__(kAlignment) std::byte memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  const unsigned groups = ceil_div(problem.heads, S::kHeads);
  const auto first_head = static_cast<int>(blockIdx.x % groups * S::kHeads);
  const auto number = static_cast<int>(blockIdx.x / groups / S::kMOperands);
  ptx::pdl_wait_and_trigger();
  if (number >= schedule.state->tiles) return;
  const MTile& tile = schedule.tiles[number];
  if constexpr (!S::kIsBackward) {
    Mainloop<S, Pass::out>(problem, shared, tile.sequence, tile.first, first_head).run();
  } else if (blockIdx.x / groups % 2 == 0) {
    Mainloop<S, Pass::grad_q>(problem, shared, tile.sequence, tile.first, first_head).run();
  } else {
    // The first keys have as much work as the last queries.
    const int mirrored = round_up(tile.sequence.length, kBlockM) - kBlockM - tile.first;
    Mainloop<S, Pass::grad_kv>(problem, shared, tile.sequence, mirrored, first_head).run();
  }
}

template <bool kIsBackward, int kHeadDim = 8>
void enqueue_mainloop(const GpuAttentionParams& problem, const Schedule& schedule, Call& call) {
  if constexpr (kHeadDim < kMaxTf32HeadSize) {
    if (larger(problem.qk_size, problem.v_size) > kHeadDim)
      return enqueue_mainloop<kIsBackward, 2 * kHeadDim>(problem, schedule, call);
  }
  using S = SharedStorage<kHeadDim, kIsBackward>;
  static_assert(sizeof(S) <= gpu::kPortableSharedBytes);
  gpu::Launch{.blocks = std::int64_t{schedule.capacity} * S::kMOperands *
                        ceil_div(problem.heads, S::kHeads),
              .threads = kTf32Threads,
              .shared_bytes = sizeof(S)}
      .enqueue(call, attention_tf32_kernel<S>, problem, schedule);
}

}  // namespace

void attend_in_tf32(const AttentionParams& checked, Call& call) {
  GpuAttentionParams problem{checked};
  const TableInputs inputs = plan_tables_and_sums(problem, call);
  const Schedule schedule = allocate_schedule(problem, kTiling, call);
  const auto padded = [&](OutputRows result, int width) {
    return padded_result(problem, result, width, Pass::grad_q, call);
  };
  const Results results{{padded(problem.is_backward ? problem.grad_v : problem.out, problem.v_size),
                         padded(problem.grad_q, problem.qk_size),
                         padded(problem.grad_k, problem.qk_size)}};
  // The tiles of about one wave of blocks.
  const int interleaved_tiles = ceil_div(4 * gpu::multiprocessors(call.device()),
                                         ceil_div(problem.heads * problem.v_size, 64));
  gpu::Launch{.blocks = 1 + scheduler::kPaddingBlocks, .threads = scheduler::kThreads}.enqueue(
      call, prepare_kernel, problem, inputs, schedule, interleaved_tiles, results,
      call.error_sink(reject_value));
  (problem.is_backward ? enqueue_mainloop<true> : enqueue_mainloop<false>)(problem, schedule, call);
  write_relative_gradients(problem, call);
}

}  // namespace hyperfuse::hstu::sm80
