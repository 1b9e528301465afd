// The relative bias of a tile in few words, which an annotator writes and the consumers read.
//
// A row of a chunk is a *stretch*. It is *simple* if its timestamps are in order, on one side of
// the row's, and in at most two buckets: its time term is then a choice between two weights. In a
// sorted history only the chunks near the diagonal have other stretches, and those chunks go the
// slow way.
#pragma once

#include "hstu/gpu/relative_bias.cuh"

namespace hyperfuse::hstu::sm90 {

// Its first `split` columns are in one bucket, and the rest in the other.
struct alignas(kAlignment) Stretch {
  float weight;  // The last column's; 0 in a slow chunk.
  float step;    // From that to the first column's.
  int split;
  std::int16_t buckets[2];
};

template <int kRows, int kColumns, bool kSumsDiagonals>
struct Notes {
  static constexpr int kChunks = kColumns / kChunkColumns;

  Stretch stretches[kChunks][kRows];
  WeightPair positions[kRows + kColumns];  // By column - row + kRows.
  std::int64_t own_times[kRows];
  std::int64_t streamed_times[kColumns];
  // For each warp, a bit for each chunk that is slow, and above those, for each that has a split.
  std::uint8_t kinds[kRows / kWarpRows];
  bool in_order[kChunks];  // With the column before.
  // The way back: each consumer warp's DiagonalSums, which the annotator adds up before it reuses
  // the notes. Atomics from every warp would cost four times as many.
  float diagonals[kRows / kWarpRows][kSumsDiagonals ? 32 * diagonal_groups(kColumns) : 1];
  int corner_distance;
};

struct TimeTables {
  float edges[kMaxLastBucket + 1];
  float weights[kMaxLastBucket + 1];
};

// In place of SlowTerms.
template <int kRows, int kColumns, bool kSumsDiagonals>
class NotedTerms {
  static constexpr int kChunks = kColumns / kChunkColumns;

 public:
  static constexpr bool kHasNotes = true;

  HF_DEVICE NotedTerms(const Attention& problem, Notes<kRows, kColumns, kSumsDiagonals>& notes,
                       const TimeTables& tables, int warp_row)
      : problem_(problem),
        notes_(notes),
        tables_(tables),
        row_(warp_row + first_lane_row()),
        // Through a vote, so that the compiler knows they are the same across the warp.
        kinds_(__reduce_or_sync(gpu::kAllLanes, notes.kinds[warp_row / kWarpRows])) {}

  HF_DEVICE unsigned slow_chunks() const { return kinds_ & ((1U << kChunks) - 1); }

  HF_DEVICE LaneTimes times() const {
    return {{notes_.own_times[row_], notes_.own_times[row_ + 8]},
            notes_.streamed_times + first_lane_column(),
            problem_.tables.scale,
            tables_.edges,
            tables_.weights};
  }

  HF_DEVICE const Stretch& stretch(int chunk, int half) const {
    return notes_.stretches[chunk][row_ + 8 * half];
  }

  // Calls body(i, its stretch, whether it is before the split) in the chunks that have a split.
  template <class Body>
  HF_DEVICE void for_split_chunks(Body body) const {
    HF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!has_split(chunk)) continue;
      const Stretch rows[2] = {stretch(chunk, 0), stretch(chunk, 1)};
      const int splits[2] = {rows[0].split - first_lane_column(),
                             rows[1].split - first_lane_column()};
      HF_UNROLL
      for (int i = 0; i < kChunkElements; ++i) {
        body(chunk * kChunkElements + i, rows[half_of(i)], column_of(i) < splits[half_of(i)]);
      }
    }
  }

  template <int kGroups>
  HF_DEVICE void note_diagonals(int place, const float (&groups)[kGroups]) const {
    HF_UNROLL
    for (int i = 0; i < kGroups; ++i)
      notes_.diagonals[row_ / kWarpRows][32 * i + place] = groups[i];
  }

  static HF_DEVICE void add_slow_positions(float (& /*arguments*/)[kColumns / 2]) {}

  // Most chunks have no split, and take one more addition an element than attention with no bias.
  template <class Body>
  HF_DEVICE void for_arguments(float (&products)[kColumns / 2], float alpha, Body body) const {
    for_split_chunks([&](int i, const Stretch& row, bool is_first) {
      products[i] = fmaf(products[i], alpha, is_first ? row.step : 0);
    });
    const WeightPair* at_corner = notes_.positions + kRows + first_lane_column() - row_;
    HF_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      const int chunk = i / kChunkElements;
      body(i, fmaf(products[i], has_split(chunk) ? 1 : alpha, position_term(at_corner, i)) +
                  stretch(chunk, half_of(i)).weight);
    }
  }

 private:
  HF_DEVICE bool has_split(int chunk) const { return (kinds_ >> (kChunks + chunk) & 1U) != 0; }

  const Attention& problem_;
  Notes<kRows, kColumns, kSumsDiagonals>& notes_;
  const TimeTables& tables_;
  int row_;
  unsigned kinds_;
};

}  // namespace hyperfuse::hstu::sm90
