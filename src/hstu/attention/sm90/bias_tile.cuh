// A tile's relative bias in compressed form, written by the BiasProducer and read by the consumers.
//
// A segment is one row of a chunk. If its timestamps are sorted, lie on one side of the row's own,
// and span at most two buckets, its time term is a choice between two weights. Chunks with any
// other segment take the generic path. In a sorted history those are only near the diagonal.
#pragma once

#include "hstu/attention/gpu/relative_bias.cuh"

namespace hyperfuse::hstu::sm90 {

// Its first `boundary` columns are in one bucket, and the rest in the other.
struct alignas(kAlignment) BucketSegment {
  float weight;  // Of the last column; 0 in a generic chunk.
  float step;    // The first column's weight minus `weight`.
  int boundary;
  std::int16_t buckets[2];
};

// In BiasTile::kinds: the warp has a row or a column after the first target's.
inline constexpr unsigned kRepeatsPositions = 1U << 8U;

template <int kRows, int kColumns, bool kSumsDiagonals>
struct BiasTile {
  static constexpr int kChunks = kColumns / kChunkColumns;

  BucketSegment segments[kChunks][kRows];
  WeightPair positions[kRows + kColumns];  // By column - row + kRows.
  std::int64_t m_times[kRows];
  std::int64_t n_times[kColumns];
  // For each consumer warp: one bit for each generic chunk, then one for each chunk with a
  // boundary; and kRepeatsPositions.
  std::uint16_t kinds[kRows / kWarpRows];
  bool in_order[kChunks];  // The chunk's timestamps, and the one before them, never fall.
  // Backward only: each consumer warp's DiagonalSums. The BiasProducer reduces them before it
  // reuses the stage, which takes a quarter of the atomics.
  float diagonals[kRows / kWarpRows][kSumsDiagonals ? 32 * diagonal_groups(kColumns) : 1];
  int corner_distance;
  int last_row, last_column;  // The first target's, or 0 if it comes earlier.
};

struct BiasTables {
  float edges[kMaxLastBucket + 1];
  float weights[kMaxLastBucket + 1];
  WeightPair no_positions[8 + 128];  // Zeros, for a warp whose position terms are added already.
};

// The interface of GenericBias, reading from a BiasTile.
template <int kRows, int kColumns, bool kSumsDiagonals>
class TiledBias {
  static constexpr int kChunks = kColumns / kChunkColumns;

 public:
  static constexpr bool kAddsTerms = true;
  static constexpr bool kHasTargetGroups = false;

  HF_DEVICE TiledBias(const GpuAttentionParams& problem,
                      BiasTile<kRows, kColumns, kSumsDiagonals>& bias_tile,
                      const BiasTables& tables, int warp_row)
      : problem_(problem),
        bias_tile_(bias_tile),
        tables_(tables),
        row_(warp_row + first_lane_row()),
        // The reduction tells the compiler that the value is warp-uniform.
        kinds_(__reduce_or_sync(gpu::kAllLanes, bias_tile.kinds[warp_row / kWarpRows])) {}

  HF_DEVICE unsigned generic_chunks() const { return kinds_ & ((1U << kChunks) - 1); }

  HF_DEVICE bool has_generic_positions() const { return (kinds_ & kRepeatsPositions) != 0; }

  template <int kCount>
  HF_DEVICE bool repeats_positions() const {
    return has_generic_positions();
  }

  HF_DEVICE FragmentTimes times() const {
    return {{bias_tile_.m_times[row_], bias_tile_.m_times[row_ + 8]},
            bias_tile_.n_times + first_lane_column(),
            problem_.tables.scale,
            tables_.edges,
            tables_.weights};
  }

  HF_DEVICE const BucketSegment& segment(int chunk, int half) const {
    return bias_tile_.segments[chunk][row_ + 8 * half];
  }

  // Calls body(i, its segment, whether it is before the boundary) in each chunk that has a
  // boundary.
  template <class Body>
  HF_DEVICE void for_boundary_chunks(Body body) const {
    HF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!has_boundary(chunk)) continue;
      const BucketSegment rows[2] = {segment(chunk, 0), segment(chunk, 1)};
      const int boundaries[2] = {rows[0].boundary - first_lane_column(),
                                 rows[1].boundary - first_lane_column()};
      HF_UNROLL
      for (int i = 0; i < kChunkElements; ++i) {
        body(chunk * kChunkElements + i, rows[half_of(i)], column_of(i) < boundaries[half_of(i)]);
      }
    }
  }

  template <int kGroups>
  HF_DEVICE void store_diagonals(int diagonal, const float (&groups)[kGroups]) const {
    HF_UNROLL
    for (int i = 0; i < kGroups; ++i)
      bias_tile_.diagonals[row_ / kWarpRows][32 * i + diagonal] = groups[i];
  }

  HF_DEVICE void add_generic_positions(float (&arguments)[kColumns / 2]) const {
    if (!has_generic_positions()) return;
    const int last_row = bias_tile_.last_row;
    const int last_column = bias_tile_.last_column - first_lane_column();
    const WeightPair* at_lane = bias_tile_.positions + kRows + first_lane_column();
    const WeightPair* rows[2] = {at_lane - min(row_, last_row), at_lane - min(row_ + 8, last_row)};
    HF_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      arguments[i] += rows[half_of(i)][min(column_of(i), last_column)].first;
    }
  }

  // Most chunks have no boundary, and cost one more addition an element than no bias.
  template <class Body>
  HF_DEVICE void for_arguments(float (&products)[kColumns / 2], float alpha, Body body) const {
    for_boundary_chunks([&](int i, const BucketSegment& row, bool is_first) {
      products[i] = fmaf(products[i], alpha, is_first ? row.step : 0);
    });
    const WeightPair* at_corner = positions_at_corner();
    HF_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      const int chunk = i / kChunkElements;
      body(i, fmaf(products[i], has_boundary(chunk) ? 1 : alpha, position_term(at_corner, i)) +
                  segment(chunk, half_of(i)).weight);
    }
  }

  // What `for_arguments` would add.
  HF_DEVICE void write_terms(float (&terms)[kColumns / 2]) const {
    const WeightPair* at_corner = positions_at_corner();
    HF_UNROLL
    for (int i = 0; i < kColumns / 2; ++i)
      terms[i] = position_term(at_corner, i) + segment(i / kChunkElements, half_of(i)).weight;
    for_boundary_chunks([&](int i, const BucketSegment& row, bool is_first) {
      if (is_first) terms[i] += row.step;
    });
  }

 private:
  HF_DEVICE const WeightPair* positions_at_corner() const {
    return has_generic_positions() ? tables_.no_positions + 8
                                   : bias_tile_.positions + kRows + first_lane_column() - row_;
  }

  HF_DEVICE bool has_boundary(int chunk) const { return (kinds_ >> (kChunks + chunk) & 1U) != 0; }

  const GpuAttentionParams& problem_;
  BiasTile<kRows, kColumns, kSumsDiagonals>& bias_tile_;
  const BiasTables& tables_;
  int row_;
  unsigned kinds_;
};

}  // namespace hyperfuse::hstu::sm90
