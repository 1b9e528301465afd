// The gradients of the relative bias's weights, from the fp32 gradients of a warp's scores in the
// pass that owns the queries. They are added up in registers as far as that goes, and then into
// gpu::ExactSums.
#pragma once

#include "gpu/reduce.cuh"
#include "hstu/sweep/relative.cuh"

namespace hyperfuse::hstu {

// Four lanes, one from each place t of a four, each get the total of their values[t]. `partners` are
// those at the places t ^ 1 and t ^ 2.
HF_DEVICE float total_of_own_place(const float* values, const int (&partners)[2]) {
  const auto exchange = [&](int round, float low, float high) {
    const bool keeps_high = (gpu::lane_index() >> round & 1) != 0;
    return (keeps_high ? high : low) +
           __shfl_sync(gpu::kAllLanes, keeps_high ? low : high, partners[round]);
  };
  const float low = exchange(0, values[0], values[1]);
  return exchange(1, low, exchange(0, values[2], values[3]));
}

// The sums along the tile's diagonals. Lane 4 g + t starts `offset` = 2 t - g from the warp's first.
template <int kCount>
HF_DEVICE void add_position_gradients(const Attention& problem, LaneCorner corner,
                                      const float (&gradients)[kCount]) {
  constexpr int kBlocks = kCount / 4;
  constexpr int kGroups = ceil_div(kBlocks + 3, 4);
  const int lane = gpu::lane_index();
  const int offset = first_lane_column() - first_lane_row();

  // Both rows' elements at distance offset + 8 block + odd. Adding -0 costs nothing.
  const auto both_rows = [&](int block, int odd) {
    const auto at = [&](int index, int half) {
      return index >= 0 && index < kBlocks ? gradients[4 * index + 2 * half + odd] : -0.0F;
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
  for (int n = 0; n < 4 * kGroups; ++n) sums[n] = offset < 0 ? sums[n + 1] : sums[n];
  const auto partner = [&](int flip) {
    const int place = (lane ^ flip) % 4;
    return 4 * (2 * place - offset) + place;
  };

  const Relative& relative = problem.relative;
  const int first = corner.streamed - corner.own - offset - 16;
  float totals[kGroups];  // All before the atomics, whose branches would part the shuffles.
  HF_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    totals[group] = total_of_own_place(sums + 4 * group, {partner(1), partner(2)});
  }
  const int reach = relative.reach();
  const int distance = first + (offset & 7) + 8 * (lane % 4);
  if (first < -reach || first + 32 * kGroups > reach) [[unlikely]] {
    // All the distances past the reach share two weights.
    float outer[2] = {};
    HF_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if (distance + 32 * group < -reach) outer[0] += totals[group];
      if (distance + 32 * group > reach) outer[1] += totals[group];
      if (abs(distance + 32 * group) > reach) totals[group] = 0;
    }
    const float before = gpu::lanes_sum(outer[0]);
    const float after = gpu::lanes_sum(outer[1]);
    if (lane < 2) problem.tables.position_sums.add(2 * reach * lane, lane == 0 ? before : after);
  }
  HF_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    problem.tables.position_sums.add(reach + distance + 32 * group, totals[group]);
  }
}

// A lane's terms mostly fall in the bucket of the one before, so it keeps that bucket's sum.
class RelativeGradients {
 public:
  // For each of an item's tiles.
  template <int kCount, class Terms>
  HF_DEVICE void add(const Attention& problem, const Pairs& pairs, const Terms& terms,
                     unsigned slow_chunks, const float (&gradients)[kCount]) {
    const RelativeTables& tables = problem.tables;
    if (tables.position_sums) add_position_gradients(problem, pairs.corner, gradients);
    if (!tables.time_sums) return;
    if constexpr (Terms::kHasStretches) add_stretches(tables, terms, gradients);
    if (slow_chunks == 0) return;
    terms.times().template for_buckets<kCount>(slow_chunks, [&](int i, int bucket) {
      add_to_bucket(tables, bucket, gradients[i]);
    });
  }

  HF_DEVICE void finish_item(const Attention& problem) { add_to_bucket(problem.tables, -1, 0); }

 private:
  template <int kCount, class Terms>
  HF_DEVICE void add_stretches(const RelativeTables& tables, const Terms& terms,
                               const float (&gradients)[kCount]) {
    // The four lanes that share two rows each take the totals of one row in every other chunk.
    constexpr int kChunks = kCount / kChunkElements;
    constexpr int kTurns = ceil_div(kChunks, 2);
    float sums[2][4 * kTurns];  // Before and after the split.
    HF_UNROLL
    for (int i = 0; i < 8 * kTurns; ++i) sums[i % 2][i / 2] = -0.0F;
    terms.for_elements([&](int i, const auto& /*stretch*/, bool is_first) {
      const int place = i / kChunkElements * 2 + half_of(i);
      if (is_first) {
        sums[0][place] += gradients[i];
      } else {
        sums[1][place] += gradients[i];
      }
    });
    const int lane = gpu::lane_index();
    const unsigned skipped = terms.slow_chunks() | kAllChunks << kChunks;
    float totals[2 * kTurns];
    int buckets[2 * kTurns];
    HF_UNROLL
    for (int i = 0; i < 2 * kTurns; ++i) {
      totals[i] = total_of_own_place(sums[i % 2] + i / 2 * 4, {lane ^ 1, lane ^ 2});
      buckets[i] = terms.stretch((i / 2 * 2 + lane / 2 % 2) % kChunks, lane % 2).buckets[i % 2];
    }
    HF_UNROLL
    for (int i = 0; i < 2 * kTurns; ++i) {
      const bool counts = (skipped >> (i / 2 * 2 + lane / 2 % 2) & 1U) == 0;
      add_to_bucket(tables, counts ? buckets[i] : bucket_, counts ? totals[i] : 0);
    }
  }

  HF_DEVICE void add_to_bucket(const RelativeTables& tables, int bucket, float term) {
    tables.time_sums.add(bucket_, bucket == bucket_ ? 0 : sum_);
    sum_ = bucket == bucket_ ? sum_ + term : term;
    bucket_ = bucket;
  }

  int bucket_ = -1;
  float sum_ = 0;
};

}  // namespace hyperfuse::hstu
