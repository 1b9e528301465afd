// All that comes before the tf32 mainloop, in one kernel: small models wait for each launch.
#include "hstu/attention/gpu/mainloop.hpp"
#include "hstu/attention/gpu/scheduler.cuh"
#include "hstu/attention/gpu/tables.cuh"

namespace hyperfuse::hstu {
namespace {

using namespace scheduler;

struct Results {
  PaddedResult all[3];
};

__global__ void __launch_bounds__(kThreads, 1)
    prepare_kernel(const __grid_constant__ GpuAttentionParams problem,
                   const __grid_constant__ TableInputs inputs, const Tiling tiling,
                   const Schedule schedule, int interleaved_tiles, const Results results,
                   const ErrorSink errors) {
  ptx::pdl_wait_and_trigger();
  problem.tables.time_sums.clear();
  problem.tables.position_sums.clear();
  if (blockIdx.x == 0)
    return list_tiles<false>(problem.batch, tiling, schedule, {}, interleaved_tiles);
  for (auto i = static_cast<int>((blockIdx.x - 1) * kThreads + threadIdx.x); i < inputs.entries;
       i += kPaddingBlocks * kThreads)
    write_tables(problem, inputs, i);
  fill_rows_without_tiles<false>(problem.batch, false, errors, results.all[0], results.all[1],
                                 results.all[2]);
}

}  // namespace

Schedule prepare_tf32(GpuAttentionParams& problem, int block_m, int head_groups, Call& call) {
  const TableInputs inputs = plan_tables_and_sums(problem, call);
  const Tiling tiling{.is_kv_pass = false, .rows = block_m, .columns = 0, .split_queries = 0};
  const Schedule schedule = allocate_schedule(problem, tiling, call);
  const auto padded = [&](OutputRows result, int width) {
    return padded_result(problem, result, width, Pass::grad_q, call);
  };
  const Results results{{padded(problem.is_backward ? problem.grad_v : problem.out, problem.v_size),
                         padded(problem.grad_q, problem.qk_size),
                         padded(problem.grad_k, problem.qk_size)}};
  // The tiles of about one wave of blocks.
  const int interleaved_tiles =
      ceil_div(256 / block_m * gpu::multiprocessors(call.device()), head_groups);
  gpu::Launch{.blocks = 1 + kPaddingBlocks, .threads = kThreads}.enqueue(
      call, prepare_kernel, problem, inputs, tiling, schedule, interleaved_tiles, results,
      call.error_sink(reject_value));
  return schedule;
}

}  // namespace hyperfuse::hstu
