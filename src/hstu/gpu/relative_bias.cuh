// The relative bias of a warp's tile, pair by pair. That suits any timestamps, at a dozen
// instructions an element. sm90/notes.cuh has a quicker way for most of a sorted history.
#pragma once

#include "hstu/gpu/buckets.cuh"
#include "hstu/gpu/fragment.cuh"

namespace hyperfuse::hstu {

// A tile's columns are taken in *chunks*.
inline constexpr int kChunkColumns = 32;
inline constexpr int kChunkElements = kChunkColumns / 2;  // A lane's.
inline constexpr unsigned kAllChunks = ~0U;

// A warp's diagonals, in groups of 32 that start kWarpRows before its first element.
HF_HOST_DEVICE constexpr int diagonal_groups(int columns) {
  return ceil_div(kWarpRows + columns, 32);
}

// One sequence's timestamps, by position.
template <bool kOwnsKeys>
class Clock {
 public:
  HF_DEVICE Clock(const RelativeTables& tables, const Sequence& sequence)
      : rows_{kOwnsKeys ? 0 : sequence.first_query, sequence.length} {
    const std::int64_t* keys = tables.key_times + sequence.key_shift;
    const std::int64_t* queries =
        tables.query_times == nullptr ? keys : tables.query_times + sequence.query_shift;
    own_ = kOwnsKeys ? keys : queries;
    streamed_ = kOwnsKeys ? queries : keys;
  }

  // A row that does not exist takes its neighbour's.
  HF_DEVICE std::int64_t own(int position) const {
    return own_[min(max(position, rows_.begin), rows_.end - 1)];
  }

  // It goes on for a tile past the end, where the pairs are multiplied by zeros.
  HF_DEVICE const std::int64_t* streamed(int position) const { return streamed_ + position; }

 private:
  Range rows_;
  const std::int64_t* own_;
  const std::int64_t* streamed_;
};

// What a lane's time terms come from.
struct LaneTimes {
  std::int64_t own[2];
  const std::int64_t* streamed;  // From the lane's first column.
  BucketScale scale;
  const float* edges;
  const float* weights;

  // Calls body(the chunk's bit, its elements' buckets) for each of those chunks. It is a loop,
  // because code for every chunk would not fit the instruction cache.
  template <int kCount, class Body>
  HF_DEVICE void for_chunks(unsigned chunks, Body body) const {
    constexpr int kElements = smaller(kChunkElements, kCount);
    chunks &= (1U << kCount / kElements) - 1;
    HF_NO_UNROLL
    for (; chunks != 0; chunks &= chunks - 1) {
      const int chunk = kCount == kElements ? 0 : __ffs(static_cast<int>(chunks)) - 1;
      const std::int64_t* times = streamed + chunk * kChunkColumns;
      int buckets[kElements];
      HF_UNROLL
      for (int i = 0; i < kElements; ++i) {
        buckets[i] = bucket_at(scale, edges, time_between(own[half_of(i)], times[column_of(i)]));
      }
      body(chunks & -chunks, buckets);
    }
  }
};

// Calls body(i, n) for the chunk's nth element i. Registers cannot be indexed, so it tries each.
template <int kCount, class Body>
HF_DEVICE void for_elements_of(unsigned chunk, Body body) {
  constexpr int kElements = smaller(kChunkElements, kCount);
  HF_UNROLL
  for (int first = 0; first < kCount; first += kElements) {
    if ((chunk >> first / kElements & 1U) == 0) continue;
    HF_UNROLL
    for (int n = 0; n < kElements; ++n) body(first + n, n);
  }
}

// Element i's position term. A lane's second row has its first's, 8 columns later.
HF_DEVICE float position_term(const WeightPair* at_corner, int i) {
  const WeightPair pair = at_corner[8 * (i / 4 - half_of(i))];
  return i % 2 == 0 ? pair.first : pair.second;
}

// Where Scores gets a tile's relative terms. These come from global memory, all the slow way.
template <bool kOwnsKeys>
class SlowTerms {
 public:
  static constexpr bool kHasNotes = false;

  HF_DEVICE SlowTerms(const Attention& problem, const Pairs& pairs)
      : problem_(problem), pairs_(pairs) {}

  HF_DEVICE unsigned slow_chunks() const {
    return pairs_.is_slow && problem_.tables.edges != nullptr ? kAllChunks : 0;
  }

  HF_DEVICE LaneTimes times() const {
    const RelativeTables& tables = problem_.tables;
    const Clock<kOwnsKeys> clock(tables, pairs_.sequence);
    const LaneCorner corner = pairs_.corner;
    return {{clock.own(corner.own), clock.own(corner.own + 8)},
            clock.streamed(corner.streamed),
            tables.scale,
            tables.edges,
            tables.time_weights};
  }

  template <int kCount>
  HF_DEVICE void add_slow_positions(float (&arguments)[kCount]) const {
    if (!pairs_.is_slow || !problem_.relative.position.values) return;
    // Further out, the whole tile has the last weight.
    const int reach = problem_.relative.reach();
    const int distance = pairs_.corner.streamed - pairs_.corner.own;
    const WeightPair* at_corner =
        problem_.tables.by_distance[kOwnsKeys] + min(max(distance, -reach - 2 * kCount), reach + 8);
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) arguments[i] += position_term(at_corner, i);
  }

  // Calls body(i, alpha products[i] + the terms that are still to be added).
  template <int kCount, class Body>
  static HF_DEVICE void for_arguments(float (&products)[kCount], float alpha, Body body) {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) body(i, products[i] * alpha);
  }

 private:
  const Attention& problem_;
  const Pairs& pairs_;
};

}  // namespace hyperfuse::hstu
