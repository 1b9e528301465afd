// Lays the relative bias and the key ranges out for the attention kernels.
#pragma once

#include "gpu/launch.cuh"
#include "hstu/attention/gpu/silu.cuh"

namespace hyperfuse::hstu {

// What `write_tables` needs beside the problem.
struct TableInputs {
  Buckets buckets;
  float unit;   // Silu::kUnit
  int entries;  // Of the longest table.
};

// Allocates the problem's tables, but not the sums of their gradients.
TableInputs plan_tables(GpuAttentionParams& problem, Call& call);
// Allocates those sums too, and queues the check of floating-point timestamps.
TableInputs plan_tables_and_sums(GpuAttentionParams& problem, Call& call);

HF_DEVICE float weight_at(const Weights& weights, int index) {
  float weight = 0;
  gpu::with_entry_type<false>(weights.dtype, [&]<class W>() {
    if (weights.values) weight = static_cast<float>(weights.values.as<W>()[index]);
  });
  return weight;
}

// Writes entry `i` of each table that has one.
HF_DEVICE void write_tables(const GpuAttentionParams& problem, const TableInputs& inputs, int i) {
  constexpr int kMargin = RelativeTables::kMargin;
  for (int number = 0; i < problem.batch.query_rows && number < problem.key_ranges.count;
       ++number) {
    problem.packed_ranges.at(i, number) = {problem.key_ranges.at(i, number)};
  }
  const RelativeBiasParams& relative = problem.relative;
  if (!relative) return;
  const RelativeTables& tables = problem.tables;
  const auto copy_time = [&](std::int64_t* times, const TimeVector& timestamps, int rows) {
    if (times != nullptr && i < rows + kMargin) times[i] = timestamps[min(i, rows - 1)];
  };
  copy_time(tables.key_times, relative.timestamps, problem.batch.key_rows);
  copy_time(tables.query_times, relative.query_timestamps, problem.batch.query_rows);
  if (i < relative.time.count) {
    tables.edges[i] = inputs.buckets.edges[i];
    tables.time_weights[i] = inputs.unit * weight_at(relative.time, i);
  }
  if (const int distance = i - relative.reach() - kMargin; distance <= relative.reach() + kMargin) {
    const auto weight = [&](int at) {
      return inputs.unit * weight_at(relative.position, relative.position_index(at));
    };
    tables.by_distance[0][distance] = {weight(distance), weight(distance + 1)};
    tables.by_distance[1][distance] = {weight(-distance), weight(-distance - 1)};
  }
}

}  // namespace hyperfuse::hstu
