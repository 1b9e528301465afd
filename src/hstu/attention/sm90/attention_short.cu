// Attention on sequences that fit in shared memory whole, so that the backward too reads its inputs
// once. docs/kernels.md explains the schedule.
//
// A work tile is one sequence in one group of heads. A producer warp loads it with TMA into a ring
// of slots, 16 rows to a slot. The other warps each take a task, 16 rows of one result, and
// multiply with mma.sync, since wgmma's 64 rows would be mostly padding.
#include <algorithm>
#include <functional>

#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/gpu/relative_bias_bwd.cuh"
#include "hstu/attention/sm90/work_tile.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

constexpr int kWorkTiles = 32;            // The most in the ring at once.
constexpr int kElements = kWarpRows / 2;  // A lane's share of a 16 x 16 tile.

enum Operand : std::uint8_t { kK, kV, kQ, kGradOut };

template <class Element, int kHeadDimension, bool kBackward, bool kRelative>
struct Config {
  using T = Element;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kIsBackward = kBackward;
  static constexpr bool kHasBias = kRelative;
  // A group's heads share each tile's mask and bias.
  static constexpr int kHeads = kHeadDim == 32 ? 2 : 1;
  // Whether this fragment of M stays in registers. The bias's gradients need them all, two
  // heads' backward one fragment's, and the largest heads most.
  static HF_HOST_DEVICE constexpr bool keeps_m(int fragment) {
    if (kHeadDim > 128) return fragment < 8;
    return !kIsBackward || (!kHasBias && (kHeads == 1 || fragment > 0));
  }
  static constexpr int kOperands = kIsBackward ? 4 : 3;
  // As many as the registers allow.
  static constexpr int kWarps = (kHeadDim >= 128 ? 12 : 16) - (kIsBackward ? 4 : 0);
  static constexpr int kConsumerWarps = kWarps - 1;
  static constexpr bool kFusesDkDv = fuses_dk_dv(Backend::sm90, kHeadDim, BiasMode::none);
  static constexpr int kSlotTasks = kIsBackward ? (kFusesDkDv ? 2 : 3) : 1;

  using Rows = Tile<kWarpRows, kHeadDim>;
  using Slot = Rows[kOperands][kHeads];
  static constexpr int kSlots = (kHasBias ? 216 : 224) * 1024 / sizeof(Slot);
  static constexpr int kLongest = longest_short_sequence(kHeadDim, kIsBackward, kHasBias);
  static_assert(kLongest <= kSlots * kWarpRows);
};

struct WorkTile {
  Sequence sequence;
  int first_head;
  int first_slot;
  int slots;  // 0 marks the end of the work.
  int tasks_taken;
};

template <class C>
struct SharedStorage {
  typename C::Slot ring[C::kSlots];
  WorkTile work_tiles[kWorkTiles];
  ptx::Barrier full[kWorkTiles], empty[kWorkTiles];
  float edges[C::kHasBias ? kMaxLastBucket + 1 : 1],
      time_weights[C::kHasBias ? kMaxLastBucket + 1 : 1];

  HF_DEVICE const typename C::Slot& slot(int first_slot, int position) const {
    const int index = first_slot + position / kWarpRows;
    return ring[index < C::kSlots ? index : index - C::kSlots];
  }
};

struct Params {
  CUtensorMap maps[4];  // By Operand.
  GpuAttentionParams problem;
};

template <class C>
class Producer {
 public:
  HF_DEVICE Producer(const Params& params, SharedStorage<C>& shared)
      : params_(params), shared_(shared) {}

  // Takes runs of work tiles, of which each lane reads one. They shrink towards the end, so that
  // the blocks finish together.
  HF_DEVICE void run(int blocks) {
    const GpuAttentionParams& problem = params_.problem;
    const int groups = ceil_div(problem.heads, C::kHeads);
    const int total = problem.batch.sequences * groups;
    const auto run_from = [&](int first) {
      return min(max((total - first) / (4 * blocks), 1), gpu::kWarpSize);
    };
    const int lane = gpu::lane_index();
    int count = run_from(0);
    for (int first = static_cast<int>(blockIdx.x) * count; first < total;) {
      Sequence mine{};
      const bool is_short =
          lane < count && first + lane < total &&
          problem.batch.read_as<false>((first + lane) / groups, mine) == SequenceError::none &&
          problem.short_sequences.holds(mine);
      for (unsigned left = gpu::ballot(is_short); left != 0; left &= left - 1) {
        const int owner = __ffs(static_cast<int>(left)) - 1;
        const auto of_owner = [&](int value) { return __shfl_sync(gpu::kAllLanes, value, owner); };
        const int row = of_owner(mine.k_row_offset);
        load({of_owner(mine.index), of_owner(mine.length), of_owner(mine.targets), 0, row, row,
              of_owner(mine.context)},
             (first + owner) % groups * C::kHeads);
      }
      count = run_from(first);
      if (lane == 0) first = atomicAdd(&problem.short_sequences.state->work_tiles_taken, count);
      first = blocks * run_from(0) + __shfl_sync(gpu::kAllLanes, first, 0);
    }
    load({}, 0);
  }

 private:
  HF_DEVICE void load(const Sequence& sequence, int first_head) {
    if (loaded_ - released_ == kWorkTiles) wait_for_oldest();
    const int slots = ceil_div(sequence.length, kWarpRows);
    ptx::Barrier& full = shared_.full[loaded_ % kWorkTiles];
    __syncwarp();
    if (ptx::elect_one()) {
      shared_.work_tiles[loaded_ % kWorkTiles] = {sequence, first_head, next_slot_, slots, 0};
      full.arrive_and_expect_tx(slots * static_cast<int>(sizeof(typename C::Slot)));
    }
    __syncwarp();
    ++loaded_;
    for (int position = 0; position < sequence.length; position += kWarpRows) {
      if (free_slots_ == 0) wait_for_oldest();
      --free_slots_;
      if (ptx::elect_one()) {
        HF_UNROLL
        for (int i = 0; i < C::kOperands * C::Rows::kPanels; ++i) {
          const int operand = i / C::Rows::kPanels;
          const int panel = i % C::Rows::kPanels;
          const gpu::TileCoordinates at = gpu::jagged_tile(
              kWarpRows, sequence.k_row_offset + position, sequence.length - position, first_head,
              panel * C::Rows::kPanelColumns);
          ptx::tma_load(shared_.ring[next_slot_][operand][0].panels[panel], params_.maps[operand],
                        at.axes, full);
        }
      }
      next_slot_ = next_slot_ + 1 == C::kSlots ? 0 : next_slot_ + 1;
    }
  }

  HF_DEVICE void wait_for_oldest() {
    shared_.empty[released_ % kWorkTiles].wait(released_ / kWorkTiles);
    free_slots_ += shared_.work_tiles[released_++ % kWorkTiles].slots;
  }

  const Params& params_;
  SharedStorage<C>& shared_;
  unsigned loaded_ = 0, released_ = 0;  // Counts of work tiles.
  int next_slot_ = 0, free_slots_ = C::kSlots;
};

// sums[8 index and on] += a b
template <class T, int kCount>
HF_DEVICE void mma(float (&sums)[kCount], int index, const std::uint32_t (&a)[4], std::uint32_t b0,
                   std::uint32_t b1) {
  auto& sum = *reinterpret_cast<float (*)[4]>(&sums[4 * index]);
  if constexpr (std::is_same_v<T, gpu::bf16>) return ptx::mma_bf16(sum, a, b0, b1);
  ptx::mma_fp16(sum, a, b0, b1);
}

// sums += factors rows, with `factors` in the accumulator layout
template <class T, int kHeadDim>
HF_DEVICE void gemm_pv(float (&sums)[kHeadDim / 2], const float (&factors)[kElements], float scale,
                       const Tile<kWarpRows, kHeadDim>& rows) {
  std::uint32_t a[4];
  HF_UNROLL
  for (int i = 0; i < 4; ++i)
    a[i] = gpu::pack<T>(scale * factors[2 * i], scale * factors[2 * i + 1]);
  HF_UNROLL
  for (int column = 0; column < kHeadDim; column += kMmaK) {
    std::uint32_t b[4];
    ptx::ldmatrix_transposed(b, rows.block_address(0, column));
    mma<T>(sums, column / 8, a, b[0], b[1]);
    mma<T>(sums, column / 8 + 1, a, b[2], b[3]);
  }
}

// BlockRange in three registers: a short sequence has a bit for each N tile, which one lane finds.
template <bool kIsKvPass>
class VisibleTiles {
 public:
  HF_DEVICE VisibleTiles(const AttentionParams& problem, const Sequence& sequence, int first) {
    const auto tile_at = [&](int position) {
      return Range{position, min(position + kWarpRows, sequence.length)};
    };
    const Visibility visibility = problem.visibility(sequence);
    const Range rows = tile_at(first);
    const Range columns = tile_at(gpu::lane_index() * kWarpRows);
    const bool is_causal = visibility.is_causal_past_context(rows) && visibility.context() == 0;
    bool is_visible =
        kIsKvPass ? columns.begin >= first && columns.size() > 0 : columns.begin <= first;
    bool is_masked = columns.begin == first;
    // Every task starts with this, so the usual mask is quick.
    if (!is_causal) [[unlikely]] {
      const Range unmasked =
          kIsKvPass ? visibility.queries_that_see_all(rows) : visibility.keys_seen_by_all(rows);
      is_visible = visible_n_ranges<kIsKvPass>(visibility, rows).next(columns.begin) < columns.end;
      is_masked = !unmasked.holds(columns);
    }
    left_ = gpu::ballot(is_visible);
    masked_ = gpu::ballot(is_masked);
    mask_mode_ = is_causal ? MaskMode::causal : MaskMode::general;
  }

  HF_DEVICE bool empty() const { return left_ == 0; }

  HF_DEVICE NTile next() {
    const unsigned bit = left_ & -left_;
    left_ -= bit;
    return {.first = (__ffs(static_cast<int>(bit)) - 1) * kWarpRows,
            .mask_mode = (masked_ & bit) != 0 ? mask_mode_ : MaskMode::none,
            .is_last = empty()};
  }

 private:
  unsigned left_, masked_;
  MaskMode mask_mode_;
};

// The mainloop of hstu/attention/gpu/mainloop.hpp, in one warp, for the 16 rows of M from `first`.
template <class C, Pass kPass>
HF_DEVICE void run_task(const GpuAttentionParams& problem, const SharedStorage<C>& shared,
                        const WorkTile& work, int first) {
  using T = typename C::T;
  constexpr bool kIsKvPass = is_kv_pass(kPass);
  constexpr int kM = kIsKvPass ? kK : kQ;
  constexpr int kN = kIsKvPass ? kQ : kK;
  constexpr int kGemms = has_ds_gemm(kPass) ? 2 : 1;  // For S, and for dP.
  constexpr int kSteps = C::kHeadDim / kMmaK;
  const int first_slot = work.first_slot;

  // Fragment i is for one step of one GEMM of one head, the step changing slowest.
  constexpr int kFragments = kSteps * C::kHeads * kGemms;
  const auto load_fragment = [&](std::uint32_t (&words)[4], const typename C::Slot& slot,
                                 int operand, int i) {
    const typename C::Rows& rows = slot[operand + i % kGemms][i / kGemms % C::kHeads];
    const int column = i / (C::kHeads * kGemms) * kMmaK;
    ptx::ldmatrix(words,
                  operand == kM ? rows.block_address(0, column) : rows.b_operand_address(column));
  };
  const typename C::Slot& m_rows = shared.slot(first_slot, first);
  std::uint32_t a[kFragments][4];
  HF_UNROLL
  for (int i = 0; i < kFragments; ++i) {
    if (C::keeps_m(i)) load_fragment(a[i], m_rows, kM, i);
  }

  const float alpha = problem.alpha.as<float>() * Silu<T>::kUnit;
  const float early_factor = has_ds_gemm(kPass) ? GradientFactors<T>(problem).early : 1;
  Accumulators<T, kPass, C::kHeadDim> sums[C::kHeads] = {};
  // NOLINTNEXTLINE(misc-const-correctness): one pass adds to it.
  TimeGradients<kElements> time_gradients;
  HF_NO_UNROLL
  for (VisibleTiles<kIsKvPass> tiles(problem, work.sequence, first); !tiles.empty();) {
    const NTile tile = tiles.next();
    const typename C::Slot& n_rows = shared.slot(first_slot, tile.first);
    const FragmentCoord coord(first, tile.first);
    const Fragment fragment{work.sequence, 0, coord, C::kHasBias, tile.mask_mode};
    const GenericBias<kIsKvPass> bias(problem, fragment);
    float terms[kElements] = {};
    int buckets[kElements] = {};  // NOLINT(misc-const-correctness): written with a bias.
    if constexpr (C::kHasBias) {
      bias.add_generic_positions(terms);
      if (bias.generic_chunks() != 0) {
        FragmentTimes times = bias.times();
        times.edges = shared.edges;
        times.find_buckets(buckets, 0);
        HF_UNROLL
        for (int i = 0; i < kElements; ++i) terms[i] += shared.time_weights[buckets[i]];
      }
    }

    float products[C::kHeads][kGemms][kElements] = {};
    HF_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      if (!C::keeps_m(i)) load_fragment(a[i], m_rows, kM, i);
      std::uint32_t b[4];
      load_fragment(b, n_rows, kN, i);
      auto& product = products[i / kGemms % C::kHeads][i % kGemms];
      mma<T>(product, 0, a[i], b[0], b[1]);
      mma<T>(product, 1, a[i], b[2], b[3]);
    }
    if (tile.mask_mode != MaskMode::none) {
      const MaskBits mask = MaskBits::of<kIsKvPass, kWarpRows>(
          problem, {work.sequence, 0, coord, false, tile.mask_mode});
      HF_UNROLL
      for (int i = 0; i < C::kHeads * kElements; ++i) {
        if (mask[i % kElements]) continue;
        terms[i % kElements] = kMaskedScore;
        products[i / kElements][0][i % kElements] = 0;
      }
    }

    float ds_of_heads[kElements];
    HF_UNROLL
    for (int head = 0; head < C::kHeads; ++head) {
      float p[kElements];
      float ds[kElements];
      HF_UNROLL
      for (int i = 0; i < kElements; ++i) {
        const Silu<T> silu(fmaf(products[head][0][i], alpha, terms[i]),
                           products[head][kGemms - 1][i]);
        p[i] = silu.value;
        ds[i] = silu.ds;
        ds_of_heads[i] = head == 0 ? silu.ds : ds_of_heads[i] + silu.ds;
      }
      if constexpr (has_pv_gemm(kPass)) gemm_pv<T>(sums[head].pv, p, 1, n_rows[kN + 1][head]);
      if constexpr (has_ds_gemm(kPass))
        gemm_pv<T>(sums[head].dqk, ds, early_factor, n_rows[kN][head]);
    }
    if constexpr (C::kHasBias && kPass == Pass::grad_q) {
      if (problem.tables.time_sums)
        time_gradients.add_to_buckets(problem.tables, buckets, ds_of_heads);
      add_relative_gradients(problem, fragment, bias, 0, ds_of_heads, time_gradients);
    }
  }
  if constexpr (C::kHasBias && kPass == Pass::grad_q) time_gradients.finish(problem.tables);
  HF_UNROLL
  for (int head = 0; head < C::kHeads; ++head) {
    if (head > 0 && work.first_head + head >= problem.heads) break;
    sums[head].store(problem, {}, {work.sequence, first, MTile::kNoSplit}, work.first_head + head,
                     0);
  }
}

// Every consumer warp visits every work tile, and takes tasks while it has any. Under a causal mask
// they come longest first.
template <class C>
HF_DEVICE void consume(const GpuAttentionParams& problem, SharedStorage<C>& shared) {
  for (unsigned number = 0;; ++number) {
    shared.full[number % kWorkTiles].wait(number / kWorkTiles);
    WorkTile& work = shared.work_tiles[number % kWorkTiles];
    const int slots = __shfl_sync(gpu::kAllLanes, work.slots, 0);
    if (slots == 0) return;
    while (true) {
      int task = gpu::lane_index() == 0 ? atomicAdd(&work.tasks_taken, 1) : 0;
      task = __shfl_sync(gpu::kAllLanes, task, 0);
      const int rank = task / C::kSlotTasks;
      if (rank >= slots) break;
      if constexpr (!C::kIsBackward) {
        run_task<C, Pass::out>(problem, shared, work, (slots - 1 - rank) * kWarpRows);
      } else if (task % C::kSlotTasks == 0) {
        run_task<C, C::kFusesDkDv ? Pass::grad_kv : Pass::grad_k>(problem, shared, work,
                                                                  rank * kWarpRows);
      } else if (task % C::kSlotTasks == 1) {
        run_task<C, Pass::grad_q>(problem, shared, work, (slots - 1 - rank) * kWarpRows);
      } else if constexpr (!C::kFusesDkDv) {
        run_task<C, Pass::grad_v>(problem, shared, work, rank * kWarpRows);
      }
    }
    shared.empty[number % kWorkTiles].arrive_for_warp();
  }
}

// A block's first and last work tiles are bound by latency. So beside long sequences the short ones
// go to few blocks, and the others leave their multiprocessors to the mainloop at once.
HF_DEVICE int working_blocks(const GpuAttentionParams& problem) {
  constexpr int kEnoughRows = 1536;
  const ShortSequences::State& state = *problem.short_sequences.state;
  const auto all = static_cast<int>(gridDim.x);
  const int rows_each = min(max(state.long_rows * problem.heads / (2 * all), 1), kEnoughRows);
  return min(ceil_div(state.short_rows * problem.heads, rows_each), all);
}

template <class C>
__global__ void __launch_bounds__(C::kWarps* gpu::kWarpSize, 1)
    short_attention_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(memory);
  if (threadIdx.x < kWorkTiles) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(C::kConsumerWarps * ptx::kWarpArrivals);
  }
  if (threadIdx.x < C::kOperands) ptx::prefetch_tensor_map(params.maps[threadIdx.x]);
  ptx::fence_barrier_init();
  __syncthreads();
  // The backward follows the dQ pass, which has waited for the scheduler. See `enqueue_passes`.
  if constexpr (!C::kIsBackward) ptx::pdl_wait();
  ptx::pdl_trigger();
  const GpuAttentionParams& problem = params.problem;
  const int blocks = working_blocks(problem);
  if (static_cast<int>(blockIdx.x) >= blocks) {
    if (blockIdx.x == 0) ptx::pdl_wait();
    return;
  }
  if constexpr (C::kHasBias) {
    for (auto i = static_cast<int>(threadIdx.x); i < problem.relative.time.count;
         i += C::kWarps * gpu::kWarpSize) {
      shared.edges[i] = problem.tables.edges[i];
      shared.time_weights[i] = problem.tables.time_weights[i];
    }
    __syncthreads();
  }
  if (gpu::warp_index() == C::kConsumerWarps) return Producer<C>(params, shared).run(blocks);
  consume(problem, shared);
  if (blockIdx.x == 0) ptx::pdl_wait();
}

template <class C>
void launch(const GpuAttentionParams& problem, void* stream) {
  static_assert(sizeof(SharedStorage<C>) <= kMaxSharedBytes);
  Params params{.maps = {}, .problem = problem};
  const Operands sides[] = {key_operands(problem), query_operands(problem)};
  for (int i = 0; i < C::kOperands; ++i)
    params.maps[i] = C::Rows::map_of(jagged_rows(problem, sides[i / 2], i % 2), C::kHeads);
  gpu::Launch{.blocks = std::min(problem.batch.sequences * ceil_div(problem.heads, C::kHeads),
                                 gpu::current_device_info().multiprocessors),
              .threads = C::kWarps * gpu::kWarpSize,
              .shared_bytes = sizeof(SharedStorage<C>)}
      .now(stream, short_attention_kernel<C>, params);
}

template <bool kIsBackward, bool kHasBias>
void enqueue(const GpuAttentionParams& problem, Call& call) {
  with_types<Backend::sm90>(problem, [&]<class T, int kHeadDim>() {
    if constexpr (longest_short_sequence(kHeadDim, kIsBackward, kHasBias) > 0)
      call.enqueue(std::bind_front(launch<Config<T, kHeadDim, kIsBackward, kHasBias>>, problem));
  });
}

}  // namespace

void attend_short(const GpuAttentionParams& problem, Call& call) {
  if (problem.relative && problem.is_backward) return enqueue<true, true>(problem, call);
  if (problem.relative) return enqueue<false, true>(problem, call);
  if (problem.is_backward) return enqueue<true, false>(problem, call);
  enqueue<false, false>(problem, call);
}

}  // namespace hyperfuse::hstu::sm90
