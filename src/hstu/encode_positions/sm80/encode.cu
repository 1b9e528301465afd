// The encoder, and the gradient of its input. One kernel searches for each row's place in the
// tables, so that the other only streams.
#include <algorithm>

#include "gpu/launch.cuh"
#include "hstu/encode_positions/params.hpp"
#include "hstu/encode_positions/sm80/dropout.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

using gpu::kRun, gpu::load_run, gpu::Run;

constexpr int kThreads = 256;

// As many as the registers hold.
template <class T, bool kIsWhole>
constexpr int kRowsOfThread = sizeof(T) == 2 && kIsWhole ? 4 : 2;

__global__ void __launch_bounds__(kThreads, 1)
    find_rows_kernel(const __grid_constant__ Positions positions, TableRows* found,
                     const ErrorSink errors) {
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  if (i < positions.sequences) errors.report(positions.bad_sequence(static_cast<int>(i)));
  if (i >= positions.rows) return;
  BadValue bad_time;
  found[i] = positions.of_row(i, bad_time);
  errors.report(bad_time);
}

// A block has whole rows, and a thread one run of kThreadRows neighbouring ones. Those often share
// a bucket, which L1 then has.
template <class T, class Table, bool kIsWhole>
__global__ void __launch_bounds__(kMaxEncodedWidth / kRun, 2)
    encode_kernel(const __grid_constant__ EncodeParams params, const TableRows* of_rows) {
  constexpr int kThreadRows = kRowsOfThread<T, kIsWhole>;
  const auto row_runs = static_cast<unsigned>(ceil_div(params.width, kRun));
  const std::int64_t first_row =
      (std::int64_t{blockIdx.x} * (blockDim.x / row_runs) + threadIdx.x / row_runs) * kThreadRows;
  const auto column = static_cast<int>(threadIdx.x % row_runs * kRun);
  const auto left = [&](int i) {
    return first_row + i < params.positions.rows ? params.width - column : 0;
  };
  // The search has waited for x, so these loads overlap it.
  Run<T> x[kThreadRows];
  HF_UNROLL
  for (int i = 0; i < kThreadRows; ++i)
    x[i] = load_run<kIsWhole>(params.x.at<T>(first_row + i) + column, left(i));
  ptx::pdl_wait_and_trigger();
  TableRows found[kThreadRows];
  HF_UNROLL
  for (int i = 0; i < kThreadRows; ++i) {
    if (left(i) > 0) found[i] = of_rows[first_row + i];
  }
  const std::uint64_t key = params.dropout.key();
  HF_UNROLL
  for (int i = 0; i < kThreadRows; ++i) {
    const auto entries = [&](InputPtr table, std::int64_t index) {
      return load_run<kIsWhole>(table.as<Table>() + index * params.width + column,
                                table && found[i].exist() ? left(i) : 0);
    };
    const Run<Table> of_position = entries(params.position_weights, found[i].position);
    const Run<Table> of_time = entries(params.time_weights, found[i].bucket);
    float values[kRun];
    HF_UNROLL
    for (int j = 0; j < kRun; ++j) {
      values[j] = found[i].exist()
                      ? fmaf(params.alpha.as<float>(), x[i][j], of_position[j] + of_time[j])
                      : found[i].otherwise();
    }
    drop(values, params.dropout, key, first_row + i, column);
    gpu::store_run<kIsWhole>(params.result.at<T>(first_row + i) + column, left(i), values);
  }
}

}  // namespace

void run(const EncodeParams& params, Call& call) {
  const Positions& positions = params.positions;
  auto* found = call.scratch<TableRows>(positions.rows);
  const auto count = std::max<std::int64_t>({positions.rows, positions.sequences, 1});
  gpu::Launch{.blocks = ceil_div(count, kThreads), .threads = kThreads}.enqueue(
      call, find_rows_kernel, positions, found, call.error_sink(reject_position));
  if (positions.rows == 0) return;
  const int row_runs = ceil_div(params.width, kRun);
  const int groups = std::max(kThreads / row_runs, 1);
  const bool is_whole = gpu::has_whole_runs(params.width, params.dtype, params.x);
  gpu::with_run_type(params.dtype, is_whole, [&]<class T, bool kIsWhole>() {
    const gpu::Launch launch{
        .blocks = ceil_div(positions.rows, groups * kRowsOfThread<T, kIsWhole>),
        .threads = groups * row_runs};
    const bool is_mixed = params.table_dtype != params.dtype;
    launch.enqueue(call,
                   is_mixed ? encode_kernel<T, float, kIsWhole> : encode_kernel<T, T, kIsWhole>,
                   params, found);
  });
}

}  // namespace hyperfuse::hstu::sm80
