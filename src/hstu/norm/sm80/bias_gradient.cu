// The sum of a matrix's rows.
#include <algorithm>

#include "gpu/launch.cuh"
#include "gpu/rows.cuh"
#include "gpu/sum_parts.hpp"
#include "hstu/norm/params.hpp"

namespace hyperfuse::hstu::sm80 {
namespace {

using gpu::has_whole_runs, gpu::kRun, gpu::load_run, gpu::Run, gpu::store_run, gpu::with_run_type;

constexpr int kThreads = 256;
constexpr int kBatch = 8;  // The loads that a thread has in flight.

// A thread adds up one run of the rows `part`, `part + parts` and so on, into sums[parts, width].
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads)
    add_rows_kernel(const ColumnSumParams params, float* sums, std::int64_t parts) {
  const std::int64_t runs = ceil_div(params.width, kRun);
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t part = thread / runs;
  const std::int64_t column = thread % runs * kRun;
  const auto left = static_cast<int>(min(params.width - column, std::int64_t{kRun}));
  ptx::pdl_wait_and_trigger();
  if (part >= parts) return;
  float totals[kRun] = {};
  for (std::int64_t first = part; first < params.rows; first += kBatch * parts) {
    Run<T> batch[kBatch];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const std::int64_t row = first + i * parts;
      batch[i] =
          load_run<kIsWhole>(params.grad_y.at<T>(row) + column, row < params.rows ? left : 0);
    }
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      float sum = batch[0][i];
      HF_UNROLL
      for (int row = 1; row < kBatch; ++row) sum += batch[row][i];
      totals[i] += sum;
    }
  }
  store_run<kIsWhole>(sums + part * params.width + column, left, totals);
}

}  // namespace

void run(const ColumnSumParams& params, Call& call) {
  const std::int64_t runs = ceil_div(params.width, kRun);
  const std::int64_t parts = std::clamp<std::int64_t>(
      std::int64_t{gpu::multiprocessors(call.device())} * 2 * kThreads / runs, 1,
      ceil_div(params.rows, kBatch));
  auto* sums = call.scratch<float>(parts * params.width);
  const gpu::Launch launch{.blocks = ceil_div(parts * runs, kThreads), .threads = kThreads};
  with_run_type(params.dtype, has_whole_runs(params.width, params.dtype, params.grad_y),
                [&]<class T, bool kIsWhole>() {
                  launch.enqueue(call, add_rows_kernel<T, kIsWhole>, params, sums, parts);
                });
  gpu::sum_parts({sums, 1, parts, params.width}, {params.grad_bias, 0, params.width}, {}, call,
                 params.bias_dtype);
}

}  // namespace hyperfuse::hstu::sm80
