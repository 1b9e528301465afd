#include <algorithm>

#include "hstu/attention/gpu/scheduler.cuh"
#include "hstu/attention/gpu/tables.cuh"
#include "hstu/attention/paged/gpu/params.hpp"

namespace hyperfuse::hstu {
namespace {

using namespace scheduler;

// A warp checks what `Batch::read` does not.
HF_DEVICE bool has_bad_entries(const PagedParams& params, const Sequence& sequence) {
  const AttentionParams& problem = params.problem;
  const RelativeBiasParams& relative = problem.relative;
  const bool has_times = relative.has_floating_times();
  BadValue found = bad_entry(
      problem.batch, sequence, has_times ? relative.timestamps : TimeVector{},
      has_times ? relative.query_timestamps : TimeVector{}, gpu::lane_index(), gpu::kWarpSize);
  HF_NO_UNROLL
  for (int head = gpu::lane_index(); problem.pages.is_fp8() && !found && head < problem.kv_heads;
       head += gpu::kWarpSize)
    found = problem.pages.bad_scale(head);
  params.errors.report(found);
  return gpu::warp_any(static_cast<bool>(found));
}

HF_DEVICE void prepare_sequence(const PagedParams& params, const PaddedResult& out, int index) {
  const AttentionParams& problem = params.problem;
  Sequence sequence{};
  if (problem.batch.read_as<true>(index, sequence) != SequenceError::none) return;
  const bool is_bad = has_bad_entries(params, sequence);
  params.is_bad[index] = is_bad;
  for (int position = sequence.first_query; is_bad && position < sequence.length; ++position) {
    fill_row(out, sequence.q_row_offset + position, static_cast<std::uint16_t>(Filling::nan));
  }
  if (params.partials.arrivals == nullptr) return;
  const std::int64_t end = PagedPartials::first_arrival(index + 1, problem.kv_heads);
  for (std::int64_t i = PagedPartials::first_arrival(index, problem.kv_heads) + gpu::lane_index();
       i < end; i += gpu::kWarpSize) {
    params.partials.arrivals[i] = 0;
  }
}

// After the scheduler's own blocks come those that prepare the sequences and write the tables.
// Left to choose, ptxas spills on sm_80 to fit two blocks on an SM.
__global__ void __launch_bounds__(kThreads, 1)
    paged_schedule_kernel(const __grid_constant__ PagedParams params,
                          const __grid_constant__ TableInputs inputs, const PaddedResult out) {
  ptx::pdl_wait_and_trigger();
  const Batch& batch = params.problem.batch;
  if (blockIdx.x == 0) return list_tiles<true>(batch, params.tiling, params.schedule, {}, 0);
  if (blockIdx.x <= kPaddingBlocks)
    return fill_rows_without_tiles<true>(batch, false, params.errors, out);
  const auto threads = static_cast<int>((gridDim.x - 1 - kPaddingBlocks) * kThreads);
  const auto thread = static_cast<int>((blockIdx.x - 1 - kPaddingBlocks) * kThreads + threadIdx.x);
  // From the last thread down, since the first have the first sequences.
  for (int i = threads - 1 - thread; i < inputs.entries; i += threads)
    write_tables(params.problem, inputs, i);
  for (int index = thread / gpu::kWarpSize; index < batch.sequences;
       index += threads / gpu::kWarpSize)
    prepare_sequence(params, out, index);
}

// A block takes a share of one sequence's new rows, and a warp one head's row at a time. The
// mainloop has no registers for this.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    check_saturation_kernel(const __grid_constant__ PagedParams params, const PaddedResult out,
                            int shares) {
  constexpr int kWarps = kThreads / gpu::kWarpSize;
  ptx::pdl_wait_and_trigger();
  const AttentionParams& problem = params.problem;
  const auto index = static_cast<int>(blockIdx.x / shares);
  Sequence sequence{};
  if (problem.batch.read_as<true>(index, sequence) != SequenceError::none) return;
  BadValue found{};
  const auto check = [&](Bad kind, const T* values, int width, float scale, int head) {
    for (int i = gpu::lane_index(); i < width; i += gpu::kWarpSize) {
      if (saturates_fp8(static_cast<float>(values[i]) / scale)) found = bad(kind, head);
    }
  };
  const int count = (problem.batch.stored(sequence) - sequence.first_query) * problem.kv_heads;
  for (int i = static_cast<int>(blockIdx.x % shares) * kWarps + gpu::warp_index(); i < count;
       i += shares * kWarps) {
    const int row = sequence.k_row_offset + sequence.first_query + params.kv_heads.quotient(i);
    const int head = params.kv_heads.remainder(i);
    const PagedKv& pages = problem.pages;
    check(Bad::k_saturates, problem.k.at<T>(row, head), problem.qk_size, pages.k.scale(head), head);
    check(Bad::v_saturates, problem.v.at<T>(row, head), problem.v_size, pages.v.scale(head), head);
  }
  params.errors.report(found);
  if (__syncthreads_or(found.kind) == 0) return;
  params.is_bad[index] = true;
  for (int position = sequence.first_query + gpu::warp_index(); position < sequence.length;
       position += kWarps)
    fill_row(out, sequence.q_row_offset + position, static_cast<std::uint16_t>(Filling::nan));
}

void enqueue_saturation_check(const PagedParams& params, const PaddedResult& out, Call& call) {
  const int sequences = params.problem.batch.sequences;
  const int shares = std::max(gpu::multiprocessors(call.device()) / sequences, 1);
  gpu::with_device_type(params.problem.dtype, [&]<class T>() {
    gpu::Launch{.blocks = std::int64_t{sequences} * shares, .threads = kThreads}.enqueue(
        call, check_saturation_kernel<T>, params, out, shares);
  });
}

bool has_aligned_rows(const Pages& pages, int width, DType dtype) {
  const std::int64_t strides = pages.page_stride | pages.row_stride | pages.head_stride;
  const auto fits = [&](std::int64_t stride) {
    return stride >= 0 && stride * size_of(dtype) <= UINT32_MAX;
  };
  return is_aligned(pages.data) && strides * size_of(dtype) % kAlignment == 0 &&
         (pages.column_stride == 1 || width == 1) && fits(pages.row_stride) &&
         fits(pages.page_stride);
}

PagedPartials plan_partials(const AttentionParams& problem, PagedTiling tiling, int most_splits,
                            int width, Call& call) {
  if (most_splits <= 1) return {};
  const Batch& batch = problem.batch;
  const std::int64_t per_query = std::int64_t{most_splits} * problem.heads_per_kv_head.divisor();
  const std::int64_t by_sequence = std::int64_t{batch.sequences} * tiling.partial_rows;
  const std::int64_t rows = std::min(batch.query_rows * per_query, by_sequence);
  return {.values = call.scratch<float>(problem.kv_heads * rows * width),
          .rows = rows,
          .rows_per_query = rows < by_sequence ? static_cast<int>(per_query) : 0,
          .rows_per_sequence = tiling.partial_rows,
          .arrivals =
              call.scratch<int>(PagedPartials::first_arrival(batch.sequences, problem.kv_heads))};
}

}  // namespace

PagedParams plan_paged(const AttentionParams& checked, int block_m, int head_dim, Call& call) {
  GpuAttentionParams problem{checked};
  const TableInputs inputs = plan_tables(problem, call);
  const Batch& batch = problem.batch;
  // With the relative bias a key takes several times as long, so more splits pay.
  const PagedTiling tiling{
      .rows = block_m,
      .sharers = problem.heads_per_kv_head.divisor(),
      .split_keys = problem.relative ? 384 : 1536,
      .partial_rows = PagedTiling::kMaxPartialRows / (problem.relative ? 1 : 2)};
  const auto most_splits = static_cast<int>(std::min<std::int64_t>(
      ceil_div(batch.page_table.width * batch.page_table.page_size(), tiling.split_keys),
      PagedTiling::kMaxSplits));
  // A split sequence has at most this many tiles too.
  const int spare_tiles =
      most_splits > 1 ? PagedTiling::kMaxSplits + tiling.partial_rows / block_m : 1;
  const std::int64_t capacity =
      batch.query_rows * tiling.sharers / block_m +
      std::int64_t{spare_tiles} * std::min(batch.sequences, batch.query_rows);
  const PagedKv& pages = problem.pages;
  const PagedParams params{
      .problem = problem,
      .kv_heads = FastDivmod(problem.kv_heads),
      .tiling = tiling,
      .schedule = {.capacity = clamp_position(capacity),
                   .state = call.scratch<ScheduleState>(1),
                   .tiles = call.scratch<MTile>(capacity)},
      .partials = plan_partials(problem, tiling, most_splits, head_dim, call),
      .entry_stride = batch.page_table.entries.stride * batch.page_table.entries.bytes(),
      .is_bad = call.scratch<bool>(batch.sequences),
      .has_aligned_pages = has_aligned_rows(pages.k, problem.qk_size, pages.dtype) &&
                           has_aligned_rows(pages.v, problem.v_size, pages.dtype),
      .errors = call.error_sink(reject_value)};
  const int bytes = size_of(problem.dtype);
  const PaddedResult out{{problem.out.first, problem.out.stride * bytes},
                         problem.out.stride * bytes};
  const int further = std::max(ceil_div(inputs.entries, kThreads),
                               ceil_div(batch.sequences, kThreads / gpu::kWarpSize));
  gpu::Launch{.blocks = 1 + kPaddingBlocks + std::min(further, kPaddingBlocks), .threads = kThreads}
      .enqueue(call, paged_schedule_kernel, params, inputs, out);
  if (pages.is_fp8() && !pages.saturate && batch.page_table.append)
    enqueue_saturation_check(params, out, call);
  return params;
}

}  // namespace hyperfuse::hstu
