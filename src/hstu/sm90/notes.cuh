// The relative bias of a tile in few words, which an annotator writes and the consumers read.
//
// A row of a chunk is a *stretch*. It is *simple* if its timestamps are in order, on one side of the
// row's, and in at most two buckets: its time term is then a choice between two weights. In a sorted
// history only the chunks near the diagonal have other stretches, and those chunks go the slow way.
#pragma once

#include "hstu/sweep/relative.cuh"

namespace hyperfuse::hstu::sm90 {

// Its first `split` columns are in one bucket, and the rest in the other.
struct alignas(kAlignment) Stretch {
  float weights[2];  // Zeros in a slow chunk.
  int split;
  std::int16_t buckets[2];
};

template <int kRows, int kColumns>
struct Notes {
  static constexpr int kChunks = kColumns / kChunkColumns;

  Stretch stretches[kChunks][kRows];
  WeightPair positions[kRows + kColumns];  // By column - row + kRows.
  std::int64_t own_times[kRows];
  std::int64_t streamed_times[kColumns];
  std::uint8_t slow_chunks[kRows / kWarpRows];
  bool in_order[kChunks];  // With the column before.
};

struct TimeTables {
  float edges[kMaxLastBucket + 1];
  float weights[kMaxLastBucket + 1];
};

// In place of SlowTerms.
template <int kRows, int kColumns>
class NotedTerms {
 public:
  static constexpr bool kHasStretches = true;

  HF_DEVICE NotedTerms(const Attention& problem, const Notes<kRows, kColumns>& notes,
                       const TimeTables& tables, int warp_row)
      : problem_(problem), notes_(notes), tables_(tables), row_(warp_row + first_lane_row()) {}

  // Through a vote, so that the compiler knows it is the same across the warp.
  HF_DEVICE unsigned slow_chunks() const {
    return __reduce_or_sync(gpu::kAllLanes, notes_.slow_chunks[row_ / kWarpRows]);
  }

  HF_DEVICE LaneTimes times() const {
    return {{notes_.own_times[row_], notes_.own_times[row_ + 8]},
            notes_.streamed_times + first_lane_column(), problem_.tables.scale, tables_.edges,
            tables_.weights};
  }

  HF_DEVICE const Stretch& stretch(int chunk, int half) const {
    return notes_.stretches[chunk][row_ + 8 * half];
  }

  // Calls body(i, its stretch, whether it is before the split).
  template <class Body>
  HF_DEVICE void for_elements(Body body) const {
    HF_UNROLL
    for (int first = 0; first < kColumns / 2; first += kChunkElements) {
      const Stretch rows[2] = {stretch(first / kChunkElements, 0), stretch(first / kChunkElements, 1)};
      const int splits[2] = {rows[0].split - first_lane_column(), rows[1].split - first_lane_column()};
      HF_UNROLL
      for (int i = 0; i < kChunkElements; ++i) {
        body(first + i, rows[half_of(i)], column_of(i) < splits[half_of(i)]);
      }
    }
  }

  static HF_DEVICE void add_slow_positions(float (& /*arguments*/)[kColumns / 2]) {}

  // In the same breath as the activation, whose special function leaves time for other instructions.
  template <class Body>
  HF_DEVICE void for_arguments(const float (&products)[kColumns / 2], float alpha, Body body) const {
    const WeightPair* at_corner = notes_.positions + kRows + first_lane_column() - row_;
    for_elements([&](int i, const Stretch& row, bool is_first) {
      body(i, fmaf(products[i], alpha, position_term(at_corner, i)) +
                  (is_first ? row.weights[0] : row.weights[1]));
    });
  }

 private:
  const Attention& problem_;
  const Notes<kRows, kColumns>& notes_;
  const TimeTables& tables_;
  int row_;
};

}  // namespace hyperfuse::hstu::sm90
