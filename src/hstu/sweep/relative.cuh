// The relative bias of a warp's tile, worked out where it is used.
#pragma once

#include "hstu/sweep/lane.cuh"
#include "ptx/math.cuh"

namespace hyperfuse::hstu {

// A tile's columns are taken in *chunks*.
inline constexpr int kChunkColumns = 32;
inline constexpr int kChunkElements = kChunkColumns / 2;  // A lane's.
inline constexpr unsigned kAllChunks = ~0U;

// One sequence's timestamps, by position.
template <bool kOwnsKeys>
class Clock {
 public:
  HF_DEVICE Clock(const RelativeTables& tables, const Sequence& sequence)
      : rows_{kOwnsKeys ? 0 : sequence.first_query, sequence.length} {
    const auto from = [](const Events& events, int shift) {
      return Events{events.times + shift, events.in_order + shift};
    };
    const Events keys = from(tables.keys, sequence.key_shift);
    const Events queries =
        tables.queries.times == nullptr ? keys : from(tables.queries, sequence.query_shift);
    own_ = kOwnsKeys ? keys.times : queries.times;
    streamed_ = kOwnsKeys ? queries : keys;
  }

  // A row that does not exist takes its neighbour's.
  HF_DEVICE std::int64_t own(int position) const {
    return __ldg(own_ + min(max(position, rows_.begin), rows_.end - 1));
  }

  // It goes on for a tile past the end, where the pairs are multiplied by zeros.
  HF_DEVICE const std::int64_t* streamed(int position) const { return streamed_.times + position; }

  HF_DEVICE bool are_in_order(int first, int last) const {
    return __ldg(streamed_.in_order + first) >= last - first;
  }

 private:
  Range rows_;
  const std::int64_t* own_;
  Events streamed_;
};

// Calls body(i, its bucket) for the elements of those chunks, a row at a time. This suits any
// timestamps, at a dozen instructions an element.
template <bool kOwnsKeys, int kCount, class Body>
HF_DEVICE void for_buckets(const RelativeTables& tables, const Pairs& pairs, unsigned chunks,
                              Body body) {
  constexpr int kElements = smaller(kChunkElements, kCount);
  const Clock<kOwnsKeys> clock(tables, pairs.sequence);
  const std::int64_t own[2] = {clock.own(pairs.corner.own), clock.own(pairs.corner.own + 8)};
 const std::int64_t* streamed = clock.streamed(pairs.corner.streamed);
  HF_UNROLL
  for (int chunk = 0; chunk < kCount / kElements; ++chunk) {
    if ((chunks >> chunk & 1U) == 0) continue;
    HF_UNROLL
    for (int n = 0; n < kElements; ++n) {
      const int half = n / (kElements / 2);
      const int place = n % (kElements / 2);
      const int i = chunk * kElements + place / 2 * 4 + 2 * half + place % 2;
      const float gap = fabsf(time_between(own[half], __ldg(streamed + column_of(i))));
      body(i, tables.scale.bucket(tables.edges, gap, ptx::log2(gap)));
    }
  }
}

// A lane's position terms. Its second row has its first's, 8 columns later.
template <bool kOwnsKeys>
class PositionTerms {
 public:
  HF_DEVICE PositionTerms(const Attention& problem, LaneCorner corner) {
    // Further out, the whole tile has the last weight.
    const int reach = problem.relative.reach();
    corner_ = problem.tables.by_distance[kOwnsKeys] +
              min(max(corner.streamed - corner.own, -reach - 128), reach + 8);
  }

  HF_DEVICE float operator[](int i) const {
    const float2 pair = __ldg(reinterpret_cast<const float2*>(corner_ + 8 * (i / 4 - half_of(i))));
    return i % 2 == 0 ? pair.x : pair.y;
  }

 private:
  const WeightPair* corner_;
};

// The relative terms that Scores adds in the same breath as the activation, whose special function
// leaves time for a few other instructions. These are none: they all go the slow way.
struct NoQuickTerms {
  static constexpr bool kExist = false;

  HF_DEVICE NoQuickTerms(const Attention& /*problem*/, const Pairs& /*pairs*/) {}

  static HF_DEVICE unsigned slow_chunks() { return 0; }

  template <int kCount, class Body>
  static HF_DEVICE void for_arguments(const Attention& /*problem*/, const Pairs& /*pairs*/,
                                      const float (&products)[kCount], float alpha, Body body) {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) body(i, products[i] * alpha);
  }
};

// The position term, and the time term of the chunks in which it is *simple*: the timestamps are in
// order, and no row passes more than one edge. In a sorted history that is all but the chunks near
// the diagonal.
//
// The four lanes that share two rows divide those rows' chunks among them, so each finds a few
// *stretches*, and they then tell each other.
template <bool kOwnsKeys, int kColumns>
class QuickTerms {
 public:
  static constexpr bool kExist = true;
  static constexpr int kStretches = kColumns / (2 * kChunkColumns);
  static_assert(kStretches > 0);

  // One row of one chunk. Its first `split` columns are in one bucket, and the rest in another.
  struct Stretch {
    unsigned split : 8;
    unsigned first_bucket : 12;
    unsigned last_bucket : 12;
    float weights[2];
  };

  HF_DEVICE QuickTerms(const Attention& problem, const Pairs& pairs) {
 if (problem.tables.edges == nullptr) return;
    const int lane = gpu::lane_index();
    const Clock<kOwnsKeys> clock(problem.tables, pairs.sequence);
    const std::int64_t own = clock.own(pairs.corner.own + 8 * (lane % 2));
    const int first = pairs.corner.streamed - first_lane_column() + lane / 2 % 2 * kChunkColumns;
    bool simple[kStretches];
    HF_UNROLL
    for (int i = 0; i < kStretches; ++i) {
      simple[i] = find(stretches_[i], problem.tables, clock, own, first + 2 * kChunkColumns * i,
                       pairs.sequence.length - 1);
    }
    HF_UNROLL
    for (int i = 0; i < kStretches; ++i) {
      constexpr unsigned kEvenChunk = 0x33333333U;
      const unsigned others = __ballot_sync(gpu::kAllLanes, !simple[i]);
      const unsigned slow = ((others & kEvenChunk) != 0 ? 1U : 0U) | ((others & ~kEvenChunk) != 0 ? 2U : 0U);
      slow_chunks_ |= slow << (2 * i);
      if ((slow >> (lane / 2 % 2) & 1U) != 0) stretches_[i] = {};
    }
  }

  HF_DEVICE unsigned slow_chunks() const { return slow_chunks_; }
  HF_DEVICE const Stretch& stretch(int index) const { return stretches_[index]; }

  // The stretch that element i is in, and which of the four lanes has it.
  static HF_DEVICE constexpr int stretch_of(int i) { return i / (2 * kChunkElements); }
  static HF_DEVICE constexpr int finder_of(int i) { return i / kChunkElements % 2 * 2 + half_of(i); }

  // What a lane needs of the stretches of one chunk.
  struct Chunk {
    int splits[2];  // By row, from the lane's first column.
    float weights[2][2];

    HF_DEVICE bool is_before_split(int i) const { return column_of(i) % kChunkColumns < splits[half_of(i)]; }
  };

  HF_DEVICE Chunk chunk_of(int first_element) const {
    Chunk chunk;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int i = first_element + 2 * half;
      const Stretch& found = stretches_[stretch_of(i)];
      const auto told = [&](auto value) { return __shfl_sync(gpu::kAllLanes, value, finder_of(i), 4); };
      chunk.splits[half] = told(static_cast<int>(found.split)) - first_lane_column();
      chunk.weights[half][0] = told(found.weights[0]);
      chunk.weights[half][1] = told(found.weights[1]);
    }
    return chunk;
  }

  // Calls body(i, alpha products[i] + its terms).
  template <class Body>
  HF_DEVICE void for_arguments(const Attention& problem, const Pairs& pairs,
                               const float (&products)[kColumns / 2], float alpha, Body body) const {
    const PositionTerms<kOwnsKeys> positions(problem, pairs.corner);
    HF_UNROLL
    for (int first = 0; first < kColumns / 2; first += kChunkElements) {
      const Chunk chunk = chunk_of(first);
      HF_UNROLL
      for (int i = first; i < first + kChunkElements; ++i) {
        const float(&weights)[2] = chunk.weights[half_of(i)];
        body(i, fmaf(products[i], alpha, positions[i]) + (chunk.is_before_split(i) ? weights[0] : weights[1]));
      }
    }
  }

 private:
  // Returns whether the stretch is simple. `limit` is the sequence's last position.
  static HF_DEVICE bool find(Stretch& stretch, const RelativeTables& tables,
                             const Clock<kOwnsKeys>& clock, std::int64_t own, int first, int limit) {
    first = min(first, limit);
    const int last = min(kChunkColumns - 1, limit - first);
    const std::int64_t* times = clock.streamed(first);
    const auto between = [&](int column) { return time_between(own, __ldg(times + column)); };
    const float ends[2] = {between(0), between(last)};
    const float near = fminf(fabsf(ends[0]), fabsf(ends[1]));
    const float far = fmaxf(fabsf(ends[0]), fabsf(ends[1]));
    const int upper = tables.scale.nearest_edge(0.5F * ptx::log2(near * far));
    const float* edges = tables.edges + upper;
    const float edge = __ldg(edges);
    const bool in_two_buckets = (__ldg(edges - 1) <= near) & (far < __ldg(edges + 1));
    const bool starts_below = fabsf(ends[0]) < edge;
    const int first_bucket = starts_below ? upper - 1 : upper;
    const int last_bucket = fabsf(ends[1]) < edge ? upper - 1 : upper;

    // The last column in the first bucket, by bisection.
    int column = 0;
    HF_UNROLL
    for (int jump = kChunkColumns / 2; jump > 0; jump /= 2) {
      const int probe = min(column + jump, last);
      if ((fabsf(between(probe)) < edge) == starts_below) column = probe;
    }
    stretch = {static_cast<unsigned>(column + 1), static_cast<unsigned>(first_bucket), static_cast<unsigned>(last_bucket),
               {__ldg(tables.time_weights + first_bucket), __ldg(tables.time_weights + last_bucket)}};
    return clock.are_in_order(first, first + last) & (ends[0] * ends[1] >= 0) & in_two_buckets;
  }

  Stretch stretches_[kStretches] = {};  // Zero weights in the slow chunks.
  unsigned slow_chunks_ = 0;
};

}  // namespace hyperfuse::hstu
