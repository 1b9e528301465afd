// SiLU of some columns of a matrix, and its backward.
#include "gpu/launch.cuh"
#include "gpu/rows.cuh"
#include "gpu/silu.cuh"
#include "hstu/norm/params.hpp"

namespace hyperfuse::hstu::sm80 {
namespace {

using gpu::has_whole_runs, gpu::kRun, gpu::load_run, gpu::Run, gpu::store_run, gpu::with_run_type;

constexpr int kThreads = 256;
constexpr int kThreadRows = 2;

// A thread has one run of kThreadRows neighbouring rows.
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads) silu_kernel(const SiluParams params) {
  const std::int64_t runs = ceil_div(params.width, kRun);
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t first_row = thread / runs * kThreadRows;
  const std::int64_t column = thread % runs * kRun;
  const auto left = [&](int row) {
    return first_row + row < params.rows
               ? static_cast<int>(min(params.width - column, std::int64_t{kRun}))
               : 0;
  };
  ptx::pdl_wait_and_trigger();
  Run<T> x[kThreadRows];
  Run<T> grad_y[kThreadRows];
  HF_UNROLL
  for (int row = 0; row < kThreadRows; ++row) {
    x[row] = load_run<kIsWhole>(params.x.at<T>(first_row + row) + column, left(row));
    grad_y[row] = load_run<kIsWhole>(params.grad_y.at<T>(first_row + row) + column,
                                     params.grad_y ? left(row) : 0);
  }
  HF_UNROLL
  for (int row = 0; row < kThreadRows; ++row) {
    float values[kRun];
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const gpu::Silu<float> silu(x[row][i], grad_y[row][i]);
      values[i] = params.grad_y ? silu.ds : silu.value;
    }
    store_run<kIsWhole>(params.result.at<T>(first_row + row) + column, left(row), values);
  }
}

}  // namespace

void run(const SiluParams& params, Call& call) {
  const std::int64_t threads = ceil_div(params.rows, kThreadRows) * ceil_div(params.width, kRun);
  const gpu::Launch launch{.blocks = ceil_div(threads, kThreads), .threads = kThreads};
  const bool is_whole =
      has_whole_runs(params.width, params.dtype, params.x, params.grad_y, params.result);
  with_run_type(params.dtype, is_whole, [&]<class T, bool kIsWhole>() {
    launch.enqueue(call, silu_kernel<T, kIsWhole>, params);
  });
}

}  // namespace hyperfuse::hstu::sm80
