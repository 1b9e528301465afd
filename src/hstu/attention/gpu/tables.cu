// Writes the tables before the mainloop, and rounds the relative bias's gradients afterwards.
#include "hstu/attention/gpu/tables.cuh"

#include <algorithm>

namespace hyperfuse::hstu {
namespace {

constexpr int kThreads = 256;
constexpr int kLeastClearingThreads = 1 << 15;

__global__ void __launch_bounds__(kThreads)
    tables_kernel(const __grid_constant__ GpuAttentionParams problem,
                  const __grid_constant__ TableInputs inputs) {
  ptx::pdl_wait_and_trigger();
  write_tables(problem, inputs, static_cast<int>(blockIdx.x * kThreads + threadIdx.x));
  problem.tables.time_sums.clear();
  problem.tables.position_sums.clear();
}

// A block for each sequence. A target count of -1 makes the scheduler treat it as a bad one.
__global__ void __launch_bounds__(kThreads, 1)
    check_times_kernel(const __grid_constant__ AttentionParams problem, int* num_targets,
                       const ErrorSink errors) {
  ptx::pdl_wait_and_trigger();
  const RelativeBiasParams& relative = problem.relative;
  Sequence sequence{};
  BadValue found = bad_sequence(problem.batch, static_cast<int>(blockIdx.x), sequence);
  if (!found) {
    found = bad_entry(problem.batch, sequence, relative.timestamps, relative.query_timestamps,
                      static_cast<int>(threadIdx.x), kThreads);
  }
  errors.report(found);
  const bool is_valid = __syncthreads_or(found.kind) == 0;
  if (threadIdx.x == 0) num_targets[blockIdx.x] = is_valid ? sequence.targets : -1;
}

float unit_of(DType dtype) {
  float unit = 0;
  gpu::with_device_type(dtype, [&]<class T>() { unit = Silu<T>::kUnit; });
  return unit;
}

}  // namespace

TableInputs plan_tables(GpuAttentionParams& problem, Call& call) {
  constexpr int kMargin = RelativeTables::kMargin;
  const RelativeBiasParams& relative = problem.relative;
  const Batch& batch = problem.batch;
  TableInputs inputs{.buckets = relative.buckets(), .unit = unit_of(problem.dtype), .entries = 0};
  const auto table = [&]<class T>(T*& values, int entries, std::int64_t copies = 1) {
    values = call.scratch<T>(copies * entries);
    inputs.entries = std::max(inputs.entries, entries);
  };
  if (problem.key_ranges) {
    table(problem.packed_ranges.values, batch.query_rows, problem.key_ranges.count);
    problem.packed_ranges.rows = batch.query_rows;
  }
  if (!relative) return inputs;
  RelativeTables& tables = problem.tables;
  if (relative.time.values) {
    table(tables.key_times, batch.key_rows + kMargin);
    if (relative.query_timestamps) table(tables.query_times, batch.query_rows + kMargin);
    table(tables.edges, relative.time.count);
    table(tables.time_weights, relative.time.count);
    tables.scale = inputs.buckets.scale;
  }
  const int distances = 2 * (relative.reach() + kMargin) + 1;
  table(tables.by_distance[0], distances, 2);
  tables.by_distance[0] += distances / 2;
  tables.by_distance[1] = tables.by_distance[0] + distances;
  return inputs;
}

TableInputs plan_tables_and_sums(GpuAttentionParams& problem, Call& call) {
  const RelativeBiasParams& relative = problem.relative;
  const TableInputs inputs = plan_tables(problem, call);
  if (relative.has_floating_times()) {
    int* num_targets = call.scratch<int>(problem.batch.sequences);
    gpu::Launch{.blocks = problem.batch.sequences, .threads = kThreads}.enqueue(
        call, check_times_kernel, problem, num_targets, call.error_sink(reject_value));
    problem.batch.num_targets = {.data = num_targets, .stride = 1, .is_int64 = false};
  }
  RelativeTables& tables = problem.tables;
  if (relative.time.gradient) tables.time_sums = gpu::plan_exact_sums(relative.time.count, call);
  if (relative.position.gradient) {
    tables.position_sums = gpu::plan_exact_sums(relative.position.count, call);
  }
  return inputs;
}

GpuAttentionParams enqueue_tables(const AttentionParams& checked, Call& call) {
  GpuAttentionParams problem{checked};
  if (!problem.relative && !problem.key_ranges) return problem;
  const TableInputs inputs = plan_tables_and_sums(problem, call);
  const int threads = std::max(inputs.entries, problem.is_backward ? kLeastClearingThreads : 0);
  gpu::Launch{.blocks = ceil_div(threads, kThreads), .threads = kThreads}.enqueue(
      call, tables_kernel, problem, inputs);
  return problem;
}

void write_relative_gradients(const GpuAttentionParams& problem, Call& call) {
  // The sums are of dS for Silu's scaled argument, and include `scale` only if it is per row.
  const Scale& scale = problem.scale;
  const gpu::Factor factor{
      .number = unit_of(problem.dtype) * (scale.values == nullptr ? scale.number.as<double>() : 1),
      .value = scale.is_per_row() ? nullptr : scale.values};
  const RelativeBiasParams& relative = problem.relative;
  gpu::write_exact_sums(
      {problem.tables.time_sums, relative.time.gradient, relative.time.dtype},
      {problem.tables.position_sums, relative.position.gradient, relative.position.dtype}, factor,
      call);
}

}  // namespace hyperfuse::hstu
