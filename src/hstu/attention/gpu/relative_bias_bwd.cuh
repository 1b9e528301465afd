// The gradients of the relative bias's weights, from a warp's fp32 dS in the dQ pass. They are
// reduced in registers first, and then added to gpu::ExactSums.
#pragma once

#include "gpu/reduce.cuh"
#include "hstu/attention/gpu/relative_bias.cuh"

namespace hyperfuse::hstu {

// The sums along the diagonals of a warp's tile, in groups of 32: one for each lane.
template <int kCount>
struct DiagonalSums {
  static constexpr int kBlocks = kCount / 4;
  static constexpr int kGroups = diagonal_groups(2 * kCount);

  int first;  // The first group's least distance.
  float groups[kGroups];

  // From the warp's first element to this lane's.
  static HF_DEVICE int offset() { return first_lane_column() - first_lane_row(); }
  static HF_DEVICE int diagonal_in_group() { return (offset() & 7) + 8 * (gpu::lane_index() % 4); }

  HF_DEVICE DiagonalSums(FragmentCoord coord, const float (&values)[kCount])
      : first(coord.n - coord.m - offset() - kWarpRows) {
    const int lane = gpu::lane_index();
    // The sum of both rows' elements on the diagonal offset + 8 block + odd. Adding -0 compiles
    // away.
    const auto both_rows = [&](int block, int odd) {
      const auto at = [&](int index, int half) {
        return index >= 0 && index < kBlocks ? values[4 * index + 2 * half + odd] : -0.0F;
      };
      return at(block, 0) + at(block + 1, 1);
    };
    // Odd columns share a diagonal with the even columns of the row above. sums[n] is for the
    // diagonal offset + 8 (n - 2).
    float sums[4 * kGroups + 1] = {};
    HF_UNROLL
    for (int block = -1; block <= kBlocks; ++block) {
      const float given = first_lane_row() == 0 ? both_rows(block - 1, 1) : both_rows(block, 1);
      sums[block + 2] = both_rows(block, 0) + __shfl_sync(gpu::kAllLanes, given, lane + 4);
    }
    // Shift, so that sums[n] is for the diagonal (offset mod 8) + 8 (n - 2), as in three other
    // lanes.
    HF_UNROLL
    for (int n = 0; n < 4 * kGroups; ++n) sums[n] = offset() < 0 ? sums[n + 1] : sums[n];
    const auto partner = [&](int flip) {
      const int quad_lane = (lane ^ flip) % 4;
      return 4 * (2 * quad_lane - offset()) + quad_lane;
    };
    HF_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      groups[group] = gpu::quad_reduce_scatter(sums + 4 * group, {partner(1), partner(2)});
    }
  }
};

// Adds a warp's groups of 32 diagonals to the gradients of their weights. The groups start at
// distance `first` and are `stride` apart. `diagonal` is this lane's index in each.
template <int kGroups>
HF_DEVICE void add_diagonals(const GpuAttentionParams& problem, int first, int diagonal, int stride,
                             const float (&groups)[kGroups]) {
  const gpu::ExactSums& weights = problem.tables.position_sums;
  const int reach = problem.relative.reach();
  float outer[2] = {};  // All the distances past the reach share two weights.
  HF_UNROLL
  for (int i = 0; i < kGroups; ++i) {
    const int distance = first + diagonal + stride * i;
    if (distance < -reach) outer[0] += groups[i];
    if (distance > reach) outer[1] += groups[i];
    if (abs(distance) <= reach && groups[i] != 0) weights.add(reach + distance, groups[i]);
  }
  __syncwarp();
  if (first >= -reach && first + stride * (kGroups - 1) + 32 <= reach) return;
  const float before = gpu::warp_reduce_sum(outer[0]);
  const float after = gpu::warp_reduce_sum(outer[1]);
  const int lane = gpu::lane_index();
  if (lane < 2) weights.add(2 * reach * lane, lane == 0 ? before : after);
}

// Rows and columns after `last`, the first target's position, count as that one. So their
// gradients are summed by column or by row. This adds them, and leaves zeros in their place.
template <int kCount>
HF_DEVICE void take_target_gradients(const GpuAttentionParams& problem, FragmentCoord coord,
                                     int last, float (&gradients)[kCount]) {
  constexpr int kGroups = ceil_div(kCount, kChunkElements);
  float rows[2] = {};
  float columns[kGroups];
  HF_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    float in_group[8] = {};
    HF_UNROLL
    for (int n = 0; n < smaller(kChunkElements, kCount); ++n) {
      const int i = group * kChunkElements + n;
      const bool is_later_key = coord.n + column_of(i) > last;
      const bool is_later_query = coord.m + 8 * half_of(i) > last;
      if (is_later_key) rows[half_of(i)] += gradients[i];
      if (is_later_query && !is_later_key) in_group[index_in_row(n)] += gradients[i];
      if (is_later_query || is_later_key) gradients[i] = 0;
    }
    columns[group] = gpu::column_reduce_scatter(in_group);
  }
  // The reduction left each lane the sum of one column: its row's number picks which of its eight.
  const int column = first_lane_row() / 2 * 8 + first_lane_column() + first_lane_row() % 2;
  add_diagonals(problem, coord.n - first_lane_column() - last, column, kChunkColumns, columns);
  HF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float sum = gpu::warp_reduce_sum<4>(rows[half]);
    if (first_lane_column() == 0 && sum != 0) {
      const int distance = max(last - (coord.m + 8 * half), 0);
      problem.tables.position_sums.add(problem.relative.position_index(distance), sum);
    }
  }
  __syncwarp();
}

// The same for groups of targets, a pair at a time.
template <int kCount>
HF_DEVICE void take_grouped_gradients(const GpuAttentionParams& problem, FragmentCoord coord,
                                      int last, float (&gradients)[kCount]) {
  const RelativeBiasParams& relative = problem.relative;
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int query = coord.m + 8 * half_of(i);
    const int key = coord.n + column_of(i);
    if (max(query, key) <= last || gradients[i] == 0) continue;
    const int distance = relative.position_of(key, last) - relative.position_of(query, last);
    problem.tables.position_sums.add(relative.position_index(distance), gradients[i]);
    gradients[i] = 0;
  }
  __syncwarp();
}

// Consecutive terms of a lane mostly fall in one bucket, so it accumulates until the bucket
// changes.
template <int kCount>
class TimeGradients {
 public:
  template <class Bias>
  HF_DEVICE void add(const RelativeTables& tables, const Bias& bias, unsigned generic_chunks,
                     const float (&gradients)[kCount]) {
    add_precomputed_chunks(*this, tables, bias, gradients);
    if (generic_chunks == 0) return;
    const FragmentTimes times = bias.times();
    times.for_chunks<kCount>(
        generic_chunks, [&]<int kElements>(unsigned chunk, const int (&buckets)[kElements]) {
          float values[kElements] = {};
          for_elements_of<kCount>(chunk, [&](int i, int n) { values[n] = gradients[i]; });
          add_to_buckets(tables, buckets, values);
        });
  }

  // A row at a time, since its neighbours share buckets.
  template <int kElements>
  HF_DEVICE void add_to_buckets(const RelativeTables& tables, const int (&buckets)[kElements],
                                const float (&terms)[kElements]) {
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      HF_UNROLL
      for (int n = 0; n < kElements; ++n) {
        if (half_of(n) == half) add_to_bucket(tables, buckets[n], terms[n]);
      }
    }
  }

  // Flushes at the end of each work tile, so that no sum depends on the scheduling.
  HF_DEVICE void finish(const RelativeTables& tables) {
    add_to_bucket(tables, -1, 0);
    __syncwarp();
  }

  HF_DEVICE int bucket() const { return bucket_; }

  HF_DEVICE void add_to_bucket(const RelativeTables& tables, int bucket, float term) {
    if (bucket != bucket_ && sum_ != 0) tables.time_sums.add(bucket_, sum_);
    sum_ = bucket == bucket_ ? sum_ + term : term;
    bucket_ = bucket;
  }

 private:
  int bucket_ = -1;
  float sum_ = 0;
};

// A back end that precomputes the bias overloads these two for its own type.
template <int kCount, bool kIsKvPass>
HF_DEVICE void add_precomputed_chunks(TimeGradients<kCount>& /*time*/,
                                      const RelativeTables& /*tables*/,
                                      const GenericBias<kIsKvPass>& /*bias*/,
                                      const float (& /*gradients*/)[kCount]) {}

template <int kCount, bool kIsKvPass>
HF_DEVICE void reduce_diagonals(const GpuAttentionParams& problem,
                                const GenericBias<kIsKvPass>& /*bias*/,
                                const DiagonalSums<kCount>& sums) {
  add_diagonals(problem, sums.first, sums.diagonal_in_group(), 32, sums.groups);
}

// Call it for each N tile.
template <int kCount, class Bias>
HF_DEVICE void add_relative_gradients(const GpuAttentionParams& problem, const Fragment& fragment,
                                      const Bias& bias, unsigned generic_chunks,
                                      const float (&gradients)[kCount],
                                      TimeGradients<kCount>& time) {
  if (problem.tables.time_sums) time.add(problem.tables, bias, generic_chunks, gradients);
  __syncwarp();
  if (!problem.tables.position_sums) return;
  float on_diagonals[kCount];
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) on_diagonals[i] = gradients[i];
  if (bias.template repeats_positions<kCount>()) [[unlikely]] {
    const int last = problem.relative.last_position(fragment.sequence);
    if (Bias::kHasTargetGroups && problem.relative.has_target_groups()) {
      take_grouped_gradients(problem, fragment.coord, last, on_diagonals);
    } else {
      take_target_gradients(problem, fragment.coord, last, on_diagonals);
    }
  }
  reduce_diagonals(problem, bias, DiagonalSums<kCount>(fragment.coord, on_diagonals));
  __syncwarp();
}

}  // namespace hyperfuse::hstu
