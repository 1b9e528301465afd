// Block 0 sorts the sequences by their number of tiles, by counting. The others zero the padding.
#include "hstu/schedule.hpp"

#include <algorithm>

#include "core/number.hpp"
#include "gpu/launch.cuh"

namespace hyperfuse::hstu {
namespace {

constexpr int kThreads = 1024;
constexpr int kBins = kThreads;  // Bin 0 holds all sequences of `kBins` tiles or more.
constexpr int kPaddingBlocks = 64;

HF_DEVICE int bin_of(int tiles) { return max(kBins - tiles, 0); }

HF_DEVICE int inclusive_warp_sum(int value) {
  HF_UNROLL
  for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(gpu::kAllLanes, value, distance);
    if (gpu::lane_index() >= distance) value += before;
  }
  return value;
}

HF_DEVICE int inclusive_block_sum(int value) {
  static_assert(kThreads == gpu::kWarpSize * gpu::kWarpSize);
  __shared__ int warp_totals[gpu::kWarpSize];
  const int warp = gpu::warp_index();
  const int lane = gpu::lane_index();
  value = inclusive_warp_sum(value);
  if (lane == gpu::kWarpSize - 1) warp_totals[warp] = value;
  __syncthreads();
  return value + __reduce_add_sync(gpu::kAllLanes, lane < warp ? warp_totals[lane] : 0);
}

HF_DEVICE void list_tiles(const Attention& problem, const Schedule& schedule, int mingled_tiles) {
  __shared__ int bin_tiles[kBins];
  __shared__ int bin_start[kBins];
  __shared__ int bin_placed[kBins];
  const int thread = static_cast<int>(threadIdx.x);
  bin_tiles[thread] = bin_placed[thread] = 0;
  __syncthreads();

  bool valid = true;
  for (int sequence = thread; sequence < problem.sequences; sequence += kThreads) {
    const std::int64_t begin = problem.seq_offsets[sequence];
    const std::int64_t end = problem.seq_offsets[sequence + 1];
    valid &= begin >= 0 && begin <= end && end <= problem.rows;
    if (!valid || begin == end) continue;
    const int tiles = ceil_div(static_cast<int>(end - begin), schedule.queries_per_tile);
    atomicAdd(&bin_tiles[bin_of(tiles)], tiles);
  }
  valid = __syncthreads_and(valid ? 1 : 0) != 0;
  const int bin_end = inclusive_block_sum(valid ? bin_tiles[thread] : 0);
  if (thread == kThreads - 1) *schedule.state = {.tiles = bin_end, .items_taken = 0};
  if (!valid) return;
  bin_start[thread] = bin_end - bin_tiles[thread];
  __syncthreads();

  for (int sequence = thread; sequence < problem.sequences; sequence += kThreads) {
    const auto first_row = static_cast<int>(problem.seq_offsets[sequence]);
    const auto length = static_cast<int>(problem.seq_offsets[sequence + 1]) - first_row;
    if (length == 0) continue;
    const int tiles = ceil_div(length, schedule.queries_per_tile);
    const int bin = bin_of(tiles);
    const int placed = atomicAdd(&bin_placed[bin], tiles);
    // Bin 0's sequences differ in length, so each is a run of its own.
    QueryTile* run = schedule.tiles + bin_start[bin] + (bin == 0 ? placed : 0);
    const int rank = bin == 0 ? 0 : placed / tiles;
    const int count = bin == 0 ? 1 : bin_tiles[bin] / tiles;
    const int mingled = ceil_div(mingled_tiles, tiles);
    for (int tile = 0; tile < tiles; ++tile) {
      run[tile_place(rank, tile, count, tiles, mingled)] = {
          first_row, length, tile * schedule.queries_per_tile, sequence};
    }
  }
}

template <class Unit>
HF_DEVICE void zero_padding(const Attention& problem, std::int64_t row_bytes) {
  const auto units_before = [&](std::int64_t row) {
    return max(min(row, std::int64_t{problem.rows}), std::int64_t{0}) *
           (row_bytes / std::int64_t{sizeof(Unit)});
  };
  const auto zero = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin + (blockIdx.x - 1) * kThreads + threadIdx.x; i < end;
         i += std::int64_t{kPaddingBlocks} * kThreads) {
      static_cast<Unit*>(problem.out)[i] = Unit{};
    }
  };
  zero(0, units_before(problem.seq_offsets[0]));
  zero(units_before(problem.seq_offsets[problem.sequences]), units_before(problem.rows));
}

__global__ void __launch_bounds__(kThreads)
    schedule_kernel(const Attention problem, const Schedule schedule, int mingled_tiles,
                    std::int64_t row_bytes) {
  gpu::await_previous_kernel();
  if (blockIdx.x == 0) {
    list_tiles(problem, schedule, mingled_tiles);
  } else if (row_bytes % sizeof(uint4) == 0) {
    zero_padding<uint4>(problem, row_bytes);
  } else {
    zero_padding<std::uint16_t>(problem, row_bytes);
  }
}

}  // namespace

Schedule plan_schedule(const Attention& problem, int queries_per_tile, Call& call) {
  const int capacity =
      std::clamp(problem.rows / queries_per_tile + problem.sequences, 1, problem.rows);
  const Schedule schedule{.queries_per_tile = queries_per_tile,
                          .capacity = capacity,
                          .state = call.scratch<ScheduleState>(1),
                          .tiles = call.scratch<QueryTile>(capacity)};
  // Two items a multiprocessor: a long one and a short one.
  const int mingled_tiles = ceil_div(2 * gpu::multiprocessors(call.device()), problem.heads);
  const std::int64_t row_bytes =
      std::int64_t{problem.heads} * problem.v_size * size_of(problem.dtype);
  gpu::Launch{.blocks = 1 + kPaddingBlocks, .threads = kThreads}.enqueue(
      call, schedule_kernel, problem, schedule, mingled_tiles, row_bytes);
  return schedule;
}

}  // namespace hyperfuse::hstu
