// Attention on sequences that fit in shared memory whole, so that the backward too reads its inputs
// once. docs/kernels.md explains the schedule.
//
// A work tile is one sequence in one group of heads. A producer warp loads it with TMA into a ring
// of slots, 16 rows to a slot. The other warps each take a task, 16 rows of one result, and
// multiply with mma.sync, since wgmma's 64 rows would be mostly padding.
#include <algorithm>
#include <functional>

#include "hstu/attention/sm90/short_tasks.cuh"

namespace hyperfuse::hstu::sm90 {
namespace short_kernel {
namespace {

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

// Every consumer warp visits every work tile, and takes tasks while it has any.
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
      if (task / C::kSlotTasks >= slots) break;
      run_numbered_task<C>(problem, shared, work, slots, task);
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
}  // namespace short_kernel

void attend_short(const GpuAttentionParams& problem, Call& call) {
  using short_kernel::enqueue;
  if (problem.relative && problem.is_backward) return enqueue<true, true>(problem, call);
  if (problem.relative) return enqueue<false, true>(problem, call);
  if (problem.is_backward) return enqueue<true, false>(problem, call);
  enqueue<false, false>(problem, call);
}

}  // namespace hyperfuse::hstu::sm90
