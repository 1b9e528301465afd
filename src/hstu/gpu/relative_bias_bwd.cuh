// The gradients of the relative bias's weights, from the fp32 gradients of a warp's scores in the
// pass that owns the queries. They are added up in registers as far as that goes, and then into
// gpu::ExactSums.
#pragma once

#include "gpu/reduce.cuh"
#include "hstu/gpu/relative_bias.cuh"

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
  static HF_DEVICE int place_in_group() { return (offset() & 7) + 8 * (gpu::lane_index() % 4); }

  HF_DEVICE DiagonalSums(LaneCorner corner, const float (&values)[kCount])
      : first(corner.streamed - corner.own - offset() - kWarpRows) {
    const int lane = gpu::lane_index();
    // Both rows' elements at offset + 8 block + odd. Adding -0 costs nothing.
    const auto both_rows = [&](int block, int odd) {
      const auto at = [&](int index, int half) {
        return index >= 0 && index < kBlocks ? values[4 * index + 2 * half + odd] : -0.0F;
      };
      return at(block, 0) + at(block + 1, 1);
    };
    // The odd columns join the even ones of the row above: sums[n] is at offset + 8 (n - 2).
    float sums[4 * kGroups + 1] = {};
    HF_UNROLL
    for (int block = -1; block <= kBlocks; ++block) {
      const float given = first_lane_row() == 0 ? both_rows(block - 1, 1) : both_rows(block, 1);
      sums[block + 2] = both_rows(block, 0) + __shfl_sync(gpu::kAllLanes, given, lane + 4);
    }
    // Now it is at (offset mod 8) + 8 (n - 2), as in three other lanes.
    HF_UNROLL
    for (int n = 0; n < 4 * kGroups; ++n) sums[n] = offset() < 0 ? sums[n + 1] : sums[n];
    const auto partner = [&](int flip) {
      const int place = (lane ^ flip) % 4;
      return 4 * (2 * place - offset()) + place;
    };
    HF_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      groups[group] = gpu::total_of_own_place(sums + 4 * group, {partner(1), partner(2)});
    }
  }
};

// Adds a warp's groups of 32 diagonals, the first from distance `first` on, to their weights.
// `place` is the lane's in each group, and they are `stride` apart.
template <int kGroups>
HF_DEVICE void add_diagonals(const Attention& problem, int first, int place, int stride,
                             const float (&groups)[kGroups]) {
  const gpu::ExactSums& weights = problem.tables.position_sums;
  const int reach = problem.relative.reach();
  float outer[2] = {};  // All the distances past the reach share two weights.
  HF_UNROLL
  for (int i = 0; i < kGroups; ++i) {
    const int distance = first + place + stride * i;
    if (distance < -reach) outer[0] += groups[i];
    if (distance > reach) outer[1] += groups[i];
    if (abs(distance) <= reach && groups[i] != 0) weights.add(reach + distance, groups[i]);
  }
  __syncwarp();
  if (first >= -reach && first + stride * (kGroups - 1) + 32 <= reach) return;
  const float before = gpu::lanes_sum(outer[0]);
  const float after = gpu::lanes_sum(outer[1]);
  const int lane = gpu::lane_index();
  if (lane < 2) weights.add(2 * reach * lane, lane == 0 ? before : after);
}

// A lane's terms mostly fall in the bucket of the one before, so it keeps that bucket's sum.
template <int kCount>
class TimeGradients {
 public:
  template <class Terms>
  HF_DEVICE void add(const RelativeTables& tables, const Terms& terms, unsigned slow_chunks,
                     const float (&gradients)[kCount]) {
    if constexpr (Terms::kHasNotes) add_stretches(tables, terms, gradients);
    if (slow_chunks == 0) return;
    const LaneTimes times = terms.times();
    times.for_chunks<kCount>(
        slow_chunks, [&]<int kElements>(unsigned chunk, const int (&buckets)[kElements]) {
          float values[kElements] = {};
          for_elements_of<kCount>(chunk, [&](int i, int n) { values[n] = gradients[i]; });
          HF_UNROLL
          for (int half = 0; half < 2; ++half) {
            HF_UNROLL
            for (int n = 0; n < kElements; ++n) {
              if (half_of(n) == half) add_to_bucket(tables, buckets[n], values[n]);
            }
          }
        });
  }

  // At the end of an item, so that no sum depends on which block had which items.
  HF_DEVICE void finish(const RelativeTables& tables) {
    add_to_bucket(tables, -1, 0);
    __syncwarp();
  }

 private:
  template <class Terms>
  HF_DEVICE void add_stretches(const RelativeTables& tables, const Terms& terms,
                               const float (&gradients)[kCount]) {
    // The four lanes that share two rows each take the totals of one row in every other chunk.
    constexpr int kChunks = kCount / kChunkElements;
    constexpr int kTurns = ceil_div(kChunks, 2);
    float sums[2][4 * kTurns];  // Before and after the split.
    HF_UNROLL
    for (int i = 0; i < 8 * kTurns; ++i) sums[i % 2][i / 2] = -0.0F;
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) sums[1][i / kChunkElements * 2 + half_of(i)] += gradients[i];
    terms.for_split_chunks([&](int i, const auto& /*stretch*/, bool is_first) {
      if (is_first) sums[0][i / kChunkElements * 2 + half_of(i)] += gradients[i];
    });
    HF_UNROLL
    for (int place = 0; place < 2 * kChunks; ++place) sums[1][place] -= sums[0][place];
    const int lane = gpu::lane_index();
    const unsigned skipped = terms.slow_chunks() | kAllChunks << kChunks;
    float totals[2 * kTurns];
    int buckets[2 * kTurns];
    HF_UNROLL
    for (int i = 0; i < 2 * kTurns; ++i) {
      totals[i] = gpu::total_of_own_place(sums[i % 2] + i / 2 * 4);
      buckets[i] = terms.stretch((i / 2 * 2 + lane / 2 % 2) % kChunks, lane % 2).buckets[i % 2];
    }
    HF_UNROLL
    for (int i = 0; i < 2 * kTurns; ++i) {
      const bool counts = (skipped >> (i / 2 * 2 + lane / 2 % 2) & 1U) == 0;
      add_to_bucket(tables, counts ? buckets[i] : bucket_, counts ? totals[i] : 0);
    }
  }

  HF_DEVICE void add_to_bucket(const RelativeTables& tables, int bucket, float term) {
    if (bucket != bucket_ && sum_ != 0) tables.time_sums.add(bucket_, sum_);
    sum_ = bucket == bucket_ ? sum_ + term : term;
    bucket_ = bucket;
  }

  int bucket_ = -1;
  float sum_ = 0;
};

// For each of an item's tiles. Terms with notes leave the diagonals there, for the annotator.
template <int kCount, class Terms>
HF_DEVICE void add_relative_gradients(const Attention& problem, const Pairs& pairs,
                                      const Terms& terms, unsigned slow_chunks,
                                      const float (&gradients)[kCount],
                                      TimeGradients<kCount>& time) {
  if (problem.tables.position_sums) {
    const DiagonalSums<kCount> sums(pairs.corner, gradients);
    if constexpr (Terms::kHasNotes) {
      terms.note_diagonals(sums.place_in_group(), sums.groups);
    } else {
      add_diagonals(problem, sums.first, sums.place_in_group(), 32, sums.groups);
    }
  }
  if (problem.tables.time_sums) time.add(problem.tables, terms, slow_chunks, gradients);
  __syncwarp();
}

}  // namespace hyperfuse::hstu
