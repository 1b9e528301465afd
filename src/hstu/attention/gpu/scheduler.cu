#include "hstu/attention/gpu/scheduler.cuh"

#include <algorithm>

namespace hyperfuse::hstu {
namespace {

using namespace scheduler;

__global__ void __launch_bounds__(kThreads, 1)
    schedule_kernel(const __grid_constant__ Batch batch, const Tiling tiling,
                    const Schedule schedule, const ShortSequences short_sequences,
                    int interleaved_tiles, const PaddedResult one, const PaddedResult other,
                    const ErrorSink errors) {
  // A KV pass's scheduler follows a kernel of the dQ pass, which has waited for the inputs and
  // writes other memory.
  if (!tiling.is_kv_pass) ptx::pdl_wait();
  ptx::pdl_trigger();
  if (blockIdx.x == 0) {
    list_tiles<false>(batch, tiling, schedule, short_sequences, interleaved_tiles);
  } else {
    fill_rows_without_tiles<false>(batch, tiling.is_kv_pass, errors, one, other);
  }
  ptx::pdl_wait();
}

}  // namespace

Schedule allocate_schedule(const GpuAttentionParams& problem, Tiling tiling, Call& call) {
  const Batch& batch = problem.batch;
  const int rows = tiling.is_kv_pass ? batch.key_rows : batch.query_rows;
  const int capacity = std::min(rows / tiling.rows + batch.sequences, rows) +
                       (tiling.split_queries > 0 ? batch.key_rows / kSplitKeys : 0);
  return {.capacity = capacity,
          .state = call.scratch<ScheduleState>(1),
          .tiles = call.scratch<MTile>(capacity),
          .block_masks = call.scratch<BlockMask>(problem.key_ranges ? capacity : 0)};
}

Schedule plan_schedule(const GpuAttentionParams& problem, Tiling tiling, PaddedResult one,
                       PaddedResult other, Call& call) {
  const Schedule schedule = allocate_schedule(problem, tiling, call);
  // Only the first pass counts the short sequences.
  ShortSequences short_sequences = problem.short_sequences;
  if (tiling.is_kv_pass) short_sequences.state = nullptr;
  // Two work tiles an SM: a long one and a short one.
  const int heads = tiling.is_kv_pass ? problem.kv_heads : problem.heads;
  const int interleaved_tiles = ceil_div(2 * gpu::multiprocessors(call.device()), heads);
  gpu::Launch{.blocks = 1 + kPaddingBlocks, .threads = kThreads}.enqueue(
      call, schedule_kernel, problem.batch, tiling, schedule, short_sequences, interleaved_tiles,
      one, other, call.error_sink(reject_value));
  if (problem.key_ranges) enqueue_block_masks(problem, tiling, schedule, call);
  return schedule;
}

}  // namespace hyperfuse::hstu
