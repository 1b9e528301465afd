// A thread block makes the BlockMask of one scheduled M tile. All heads share it.
#include "hstu/attention/gpu/fragment.cuh"

namespace hyperfuse::hstu {
namespace {

constexpr int kThreads = 256;

// The M tile's rows are queries, of which each thread takes one.
HF_DEVICE void mark_keys(const GpuAttentionParams& problem, const Sequence& sequence, Range queries,
                         BlockMask& mask) {
  const int query = queries.begin + static_cast<int>(threadIdx.x);
  const int last_of_block = (1 << mask.log2_block) - 1;
  for (int word = 0; 32 * word <= mask.block_of(sequence.length - 1); ++word) {
    std::uint32_t any = 0;
    std::uint32_t full = query < queries.end ? 0 : ~0U;
    for (int number = 0; query < queries.end && number < problem.key_ranges.count; ++number) {
      const Range keys = problem.packed_ranges.at(sequence.q_row_offset + query, number)
                             .within({0, sequence.length});
      if (keys.size() <= 0) continue;
      const auto blocks = [&](int begin, int end) {
        return bits_between(mask.block_of(begin) - 32 * word, mask.block_of(end) - 32 * word);
      };
      any |= blocks(keys.begin, keys.end + last_of_block);
      full |= blocks(keys.begin + last_of_block,
                     keys.end + (keys.end == sequence.length ? last_of_block : 0));
    }
    any = __reduce_or_sync(gpu::kAllLanes, any);
    full = __reduce_and_sync(gpu::kAllLanes, full);
    if (gpu::lane_index() == 0) {
      atomicOr(&mask.any[word], any);
      atomicAnd(&mask.full[word], full);
    }
  }
}

// The M tile's rows are keys. A warp's 32 queries lie in one block.
HF_DEVICE void mark_queries(const GpuAttentionParams& problem, const Sequence& sequence, Range keys,
                            BlockMask& mask) {
  const int lane = gpu::lane_index();
  const int first_seeing =
      min(problem.visibility(sequence).queries_that_see(keys).next(mask.origin), sequence.length);
  const int start = mask.origin + (mask.block_of(first_seeing) << mask.log2_block);
  constexpr int kBatch = 4;  // Loads in flight together.
  for (int first = start + static_cast<int>(threadIdx.x) - lane; first < sequence.length;
       first += kBatch * kThreads) {
    bool any[kBatch] = {};
    bool full[kBatch] = {};
    HF_NO_UNROLL
    for (int number = 0; number < problem.key_ranges.count; ++number) {
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int query = min(first + i * kThreads + lane, sequence.length - 1);
        const Range allowed = problem.packed_ranges.at(sequence.q_row_offset + query, number);
        any[i] |= allowed.within(keys).size() > 0;
        full[i] |= allowed.holds(keys);
      }
    }
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads >= sequence.length) break;
      const int block = mask.block_of(first + i * kThreads);
      const std::uint32_t bit = 1U << block % 32;
      if (gpu::warp_any(any[i]) && lane == 0) atomicOr(&mask.any[block / 32], bit);
      if (gpu::warp_any(!full[i]) && lane == 0) atomicAnd(&mask.full[block / 32], ~bit);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    block_mask_kernel(const __grid_constant__ GpuAttentionParams problem, const Tiling tiling,
                      const Schedule schedule) {
  __shared__ BlockMask mask;
  ptx::pdl_wait_and_trigger();
  if (static_cast<int>(blockIdx.x) >= schedule.state->tiles) return;
  const MTile tile = schedule.tiles[blockIdx.x];
  const Sequence& sequence = tile.sequence;
  if (threadIdx.x < BlockMask::kWords) {
    mask.any[threadIdx.x] = 0;
    mask.full[threadIdx.x] = ~0U;
  }
  if (threadIdx.x == 0) {
    const int least =
        max(max(tiling.columns, gpu::kWarpSize), ceil_div(sequence.length, 32 * BlockMask::kWords));
    mask.origin = tiling.is_kv_pass ? sequence.first_query : 0;
    mask.log2_block = 32 - __clz(least - 1);
  }
  __syncthreads();
  const Range rows{tile.first, min(tile.first + tiling.rows, sequence.length)};
  if (tiling.is_kv_pass) {
    mark_queries(problem, sequence, rows, mask);
  } else {
    mark_keys(problem, sequence, rows, mask);
  }
  __syncthreads();
  if (threadIdx.x == 0) schedule.block_masks[blockIdx.x] = mask;
}

}  // namespace

void enqueue_block_masks(const GpuAttentionParams& problem, Tiling tiling, const Schedule& schedule,
                         Call& call) {
  gpu::Launch{.blocks = schedule.capacity, .threads = kThreads}.enqueue(call, block_mask_kernel,
                                                                        problem, tiling, schedule);
}

}  // namespace hyperfuse::hstu
