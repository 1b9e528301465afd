#include <algorithm>

#include "gpu/launch.cuh"
#include "gpu/rows.cuh"
#include "hstu/target_rows/params.hpp"

namespace hyperfuse::hstu::sm80 {
namespace {

using gpu::kRun;

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    target_rows_kernel(const __grid_constant__ TargetRowsParams params, const ErrorSink errors) {
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  if (i <= params.sequences) errors.report(params.visit_offset(static_cast<int>(i)));
  if (i < params.targets) params.rows[i] = params.row_of(i);
}

// A thread has one run of one row.
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads) move_rows_kernel(const MoveRowsParams params) {
  const std::int64_t runs = ceil_div(params.width, kRun);
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t i = thread / runs;
  const std::int64_t column = thread % runs * kRun;
  const auto left = static_cast<int>(params.width - column);
  ptx::pdl_wait_and_trigger();
  if (i >= params.count) return;
  const std::int64_t row = params.rows[i];
  const bool exists = params.exists(row);
  if (params.adds && !exists) return;
  T* const to = params.to.at<T>(params.adds ? row : i) + column;
  const auto moved =
      gpu::load_run<kIsWhole>(params.from.at<T>(params.adds ? i : row) + column, exists ? left : 0);
  const auto before = gpu::load_run<kIsWhole>(to, params.adds ? left : 0);
  float values[kRun];
  HF_UNROLL
  for (int j = 0; j < kRun; ++j) values[j] = exists ? moved[j] + before[j] : NAN;
  gpu::store_run<kIsWhole>(to, left, values);
}

}  // namespace

void run(const TargetRowsParams& params, Call& call) {
  const std::int64_t count = std::max<std::int64_t>(params.sequences + 1, params.targets);
  gpu::Launch{.blocks = ceil_div(count, kThreads), .threads = kThreads}.enqueue(
      call, target_rows_kernel, params, call.error_sink(reject_targets));
}

void run(const MoveRowsParams& params, Call& call) {
  const gpu::Launch launch{
      .blocks = ceil_div(params.count * ceil_div(params.width, kRun), kThreads),
      .threads = kThreads};
  const bool is_whole = gpu::has_whole_runs(params.width, params.dtype, params.from, params.to);
  gpu::with_run_type(params.dtype, is_whole, [&]<class T, bool kIsWhole>() {
    launch.enqueue(call, move_rows_kernel<T, kIsWhole>, params);
  });
}

}  // namespace hyperfuse::hstu::sm80
