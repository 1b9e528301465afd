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
  float outer[2] = {};  // All the distances past the reach share two weights.
  HF_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const float sum = total_of_own_place(sums + 4 * group, {partner(1), partner(2)});
    const int distance = first + (offset & 7) + 8 * (4 * group + lane % 4);
    const bool is_within = abs(distance) <= relative.reach();
    problem.tables.position_sums.add(relative.reach() + distance, is_within ? sum : 0);
    if (distance < -relative.reach()) outer[0] += sum;
    if (distance > relative.reach()) outer[1] += sum;
  }
  if (first < -relative.reach() || first + 32 * kGroups > relative.reach()) {
    const float before = gpu::lanes_sum(outer[0]);
    const float after = gpu::lanes_sum(outer[1]);
    if (lane < 2) problem.tables.position_sums.add(2 * relative.reach() * lane, lane == 0 ? before : after);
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
    if constexpr (Terms::kExist) add_stretches(tables, terms, gradients);
    if (slow_chunks == 0) return;
    for_buckets<false, kCount>(tables, pairs, slow_chunks, [&](int i, int bucket) {
      add_to_bucket(tables, bucket, gradients[i]);
    });
  }

  HF_DEVICE void finish_item(const Attention& problem) { add_to_bucket(problem.tables, -1, 0); }

 private:
  template <int kCount, class Terms>
  HF_DEVICE void add_stretches(const RelativeTables& tables, const Terms& terms,
                               const float (&gradients)[kCount]) {
    const int lane = gpu::lane_index();
    HF_UNROLL
    for (int index = 0; index < Terms::kStretches; ++index) {
      float sums[2][4] = {};  // Before and after the split, by finder.
      HF_UNROLL
      for (int first = 0; first < 2 * kChunkElements; first += kChunkElements) {
        const int start = 2 * kChunkElements * index + first;
        const auto chunk = terms.chunk_of(start);
        HF_UNROLL
        for (int i = start; i < start + kChunkElements; ++i) {
          if (chunk.is_before_split(i)) {
            sums[0][Terms::finder_of(i)] += gradients[i];
          } else {
            sums[1][Terms::finder_of(i)] += gradients[i];
          }
        }
      }
      const bool is_slow = (terms.slow_chunks() >> (2 * index + lane / 2 % 2) & 1U) != 0;
      HF_UNROLL
      for (int end = 0; end < 2; ++end) {
        const float sum = total_of_own_place(sums[end], {lane ^ 1, lane ^ 2});
        const auto& stretch = terms.stretch(index);
 const int bucket = end == 0 ? stretch.first_bucket : stretch.last_bucket;
 add_to_bucket(tables, is_slow ? bucket_ : bucket, is_slow ? 0 : sum);
      }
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
