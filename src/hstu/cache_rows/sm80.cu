// A block takes one sequence at a time. Each block checks all offsets for itself, since a bad one
// anywhere leaves every sequence's rows in doubt.
#include <algorithm>

#include "hstu/cache_rows/params.hpp"
#include "hstu/common/gpu/checksum.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;

HF_DEVICE bool has_none(const BadValue& found, ErrorSink errors) {
  errors.report(found);
  return __syncthreads_or(found.kind) == 0;
}

HF_DEVICE bool has_valid_offsets(const CacheRowsParams& problem, ErrorSink errors) {
  BadValue found{};
  for (auto index = static_cast<int>(threadIdx.x); index < problem.sequences && !found;
       index += kThreads)
    found = bad_offsets(Bad::offsets_of_x, problem.seq_offsets, index, problem.rows);
  return has_none(found, errors);
}

// The whole grid shares these rows.
HF_DEVICE void write_spare_rows(const CacheRowsParams& problem, std::int64_t begin,
                                std::int64_t end) {
  for (std::int64_t row = begin + blockIdx.x * kThreads + threadIdx.x; row < end;
       row += gridDim.x * kThreads) {
    problem.write_row(row, problem.spare_row());
  }
}

__global__ void __launch_bounds__(kThreads)
    cache_rows_kernel(const __grid_constant__ CacheRowsParams problem, const ErrorSink errors) {
  ptx::pdl_wait_and_trigger();
  const bool is_stale = !matches(checksum_of(problem.writer), checksum_of(problem.checksum));
  const bool has_rows = has_valid_offsets(problem, errors);
  write_spare_rows(problem, 0, has_rows ? problem.seq_offsets[0] : problem.rows);
  if (has_rows) write_spare_rows(problem, problem.seq_offsets[problem.sequences], problem.rows);
  for (auto index = static_cast<int>(blockIdx.x); index < problem.sequences; index += gridDim.x) {
    const CacheSlot slot = problem.slot(index);
    const bool is_valid =
        has_rows &&
        has_none(problem.bad_slot(index, is_stale, static_cast<int>(threadIdx.x), kThreads),
                 errors);
    if (threadIdx.x == 0) problem.write_lengths(index, slot, is_valid, is_stale);
    if (!has_rows) continue;
    for (std::int64_t row = slot.begin + threadIdx.x; row < slot.end; row += kThreads) {
      problem.write_row(row, is_valid ? problem.cache_row(index, slot, row) : problem.spare_row());
    }
  }
}

}  // namespace

void run(const CacheRowsParams& problem, Call& call) {
  const int most = kBlocksPerMultiprocessor * gpu::multiprocessors(call.device());
  gpu::Launch{.blocks = std::min(problem.sequences, most), .threads = kThreads}.enqueue(
      call, cache_rows_kernel, problem, call.error_sink(reject_value));
}

}  // namespace hyperfuse::hstu::sm80
