// Lays the relative bias out before the mainloop, and rounds its gradients afterwards.
#include <algorithm>

#include "gpu/launch.cuh"
#include "hstu/gpu/silu.cuh"

namespace hyperfuse::hstu {
namespace {

constexpr int kThreads = 256;
constexpr int kLeastClearingThreads = 1 << 15;
constexpr int kMargin = RelativeTables::kMargin;

HF_DEVICE void copy_time(std::int64_t* times, const TimeVector& timestamps, int rows, int row) {
  if (times != nullptr && row < rows + kMargin) times[row] = timestamps[min(row, rows - 1)];
}

HF_DEVICE float weight_at(const Weights& weights, int index) {
  float weight = 0;
  gpu::with_entry_type<false>(weights.dtype, [&]<class W>() {
    if (weights.values) weight = static_cast<float>(weights.values.as<W>()[index]);
  });
  return weight;
}

__global__ void __launch_bounds__(kThreads)
    tables_kernel(const __grid_constant__ GpuAttentionParams problem,
                  const __grid_constant__ Buckets buckets, float unit) {
  ptx::pdl_wait_and_trigger();
  const RelativeBiasParams& relative = problem.relative;
  const RelativeTables& tables = problem.tables;
  const auto i = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  copy_time(tables.key_times, relative.timestamps, problem.batch.key_rows, i);
  copy_time(tables.query_times, relative.query_timestamps, problem.batch.query_rows, i);
  tables.time_sums.clear();
  tables.position_sums.clear();

  if (i < relative.time.count) {
    tables.edges[i] = buckets.edges[i];
    tables.time_weights[i] = unit * weight_at(relative.time, i);
  }
  if (const int distance = i - relative.reach() - kMargin; distance <= relative.reach() + kMargin) {
    const auto weight = [&](int at) {
      return unit * weight_at(relative.position, relative.position_index(at));
    };
    tables.by_distance[0][distance] = {weight(distance), weight(distance + 1)};
    tables.by_distance[1][distance] = {weight(-distance), weight(-distance - 1)};
  }
}

// A block for each sequence. A target count of -1 makes the scheduler treat it as a bad one.
__global__ void __launch_bounds__(kThreads)
    check_times_kernel(const __grid_constant__ AttentionParams problem, int* num_targets) {
  ptx::pdl_wait_and_trigger();
  const RelativeBiasParams& relative = problem.relative;
  Sequence sequence{};
  bool is_valid = problem.batch.read(static_cast<int>(blockIdx.x), sequence) == SequenceError::none;
  for (auto i = static_cast<int>(threadIdx.x); is_valid && i < sequence.length; i += kThreads) {
    is_valid =
        relative.timestamps.is_valid(sequence.k_row_offset + i) &&
        (i < sequence.first_query || relative.query_timestamps.is_valid(sequence.q_row_offset + i));
  }
  is_valid = __syncthreads_and(is_valid ? 1 : 0) != 0;
  if (threadIdx.x == 0) num_targets[blockIdx.x] = is_valid ? sequence.targets : -1;
}

float unit_of(DType dtype) {
  float unit = 0;
  gpu::with_device_type(dtype, [&]<class T>() { unit = Silu<T>::kUnit; });
  return unit;
}

}  // namespace

GpuAttentionParams plan_relative_tables(const AttentionParams& checked, Call& call) {
  GpuAttentionParams problem{checked};
  const RelativeBiasParams& relative = problem.relative;
  if (!relative) return problem;
  RelativeTables& tables = problem.tables;
  const Buckets buckets = relative.buckets();
  const int distances = 2 * (relative.reach() + kMargin) + 1;
  int threads = distances;
  const auto table = [&]<class T>(T*& values, int count) {
    values = call.scratch<T>(count);
    threads = std::max(threads, count);
  };
  if (relative.time.values) {
    table(tables.key_times, problem.batch.key_rows + kMargin);
    if (relative.query_timestamps) table(tables.query_times, problem.batch.query_rows + kMargin);
    table(tables.edges, relative.time.count);
    table(tables.time_weights, relative.time.count);
    tables.scale = buckets.scale;
  }
  if (relative.has_floating_times()) {
    int* num_targets = call.scratch<int>(problem.batch.sequences);
    gpu::Launch{.blocks = problem.batch.sequences, .threads = kThreads}.enqueue(
        call, check_times_kernel, checked, num_targets);
    problem.batch.num_targets = {.data = num_targets, .stride = 1, .is_int64 = false};
  }
  tables.by_distance[0] = call.scratch<WeightPair>(2 * distances) + distances / 2;
  tables.by_distance[1] = tables.by_distance[0] + distances;
  if (relative.time.gradient) tables.time_sums = gpu::plan_exact_sums(relative.time.count, call);
  if (relative.position.gradient) {
    tables.position_sums = gpu::plan_exact_sums(relative.position.count, call);
  }
  threads = std::max(threads, problem.is_backward ? kLeastClearingThreads : 0);
  gpu::Launch{.blocks = ceil_div(threads, kThreads), .threads = kThreads}.enqueue(
      call, tables_kernel, problem, buckets, unit_of(problem.dtype));
  return problem;
}

void write_relative_gradients(const GpuAttentionParams& problem, Call& call) {
  // The sums are of dS for Silu's scaled argument, and include `scale` only if it is per row.
  const Scale& scale = problem.scale;
  const gpu::Factor factor{
      .number = unit_of(problem.dtype) * (scale.values == nullptr ? scale.number.as<double>() : 1),
      .value = scale.is_per_row() ? nullptr : scale.values};
  const auto write = [&](const gpu::ExactSums& sums, const Weights& weights) {
    if (sums) gpu::write_exact_sums(sums, factor, weights.gradient, weights.dtype, call);
  };
  write(problem.tables.time_sums, problem.relative.time);
  write(problem.tables.position_sums, problem.relative.position);
}

}  // namespace hyperfuse::hstu
