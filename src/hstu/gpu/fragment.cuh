// A warp's tile of 16 own rows by some streamed columns, as the tensor cores' accumulators hold it
// (see ptx/mma.cuh). Each lane has two rows, and two of every eight columns.
#pragma once

#include <cstdint>

#include "gpu/launch.cuh"
#include "hstu/gpu/block_range.hpp"

namespace hyperfuse::hstu {

inline constexpr int kWarpRows = 16;

// Element i is in the lane's row `half_of(i)`, and is its `place_of(i)`th there.
HF_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
HF_DEVICE constexpr int place_of(int i) { return i / 4 * 2 + i % 2; }

// Element i is 8 half_of(i) rows and `column_of(i)` columns from the lane's first.
HF_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
HF_DEVICE int first_lane_row() { return gpu::lane_index() / 4; }
HF_DEVICE int first_lane_column() { return gpu::lane_index() % 4 * 2; }

// The positions of the lane's first element.
struct LaneCorner {
  int own, streamed;

  HF_DEVICE LaneCorner(int first_row, int first_column)
      : own(first_row + first_lane_row()), streamed(first_column + first_lane_column()) {}
};

// Where a lane's pairs are.
struct Pairs {
  const Sequence& sequence;
  int head;
  LaneCorner corner;
  bool is_slow;  // They have extras, and no quick way of adding them.
  Edge edge;
};

// Which of the lane's elements are visible, for tiles of up to 128 columns.
class Seen {
 public:
  static HF_DEVICE Seen all() {
    Seen seen;
    seen.bits_[0] = seen.bits_[1] = ~0U;
    return seen;
  }

  template <bool kOwnsKeys>
  static HF_DEVICE Seen at(const MaskSettings& masks, const Sequence& sequence, LaneCorner corner) {
    const Visibility visibility(masks, sequence.length, sequence.targets);
    const Range rows{kOwnsKeys ? 0 : sequence.first_query, sequence.length};
    Seen seen;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Range own{corner.own + 8 * half, corner.own + 8 * half + 1};
      const Spans spans = spans_across<kOwnsKeys>(visibility, own);
      std::uint32_t bits = 0;
      HF_UNROLL
      for (int part = 0; part < Spans::kParts; ++part) {
        bits |= places_before(spans.parts[part].end - corner.streamed) &
                ~places_before(spans.parts[part].begin - corner.streamed);
      }
      seen.bits_[half] = rows.holds(own) ? bits : 0;
    }
    return seen;
  }

  // Quicker, for Edge::diagonal. Positions past the sequence's end may count as seen.
  template <bool kOwnsKeys>
  static HF_DEVICE Seen at_diagonal(LaneCorner corner) {
    Seen seen;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int distance = corner.own + 8 * half - corner.streamed;
      seen.bits_[half] = kOwnsKeys ? ~places_before(distance) : places_before(distance + 1);
    }
    return seen;
  }

  // The slow way reads only what is seen, so it needs the exact answer.
  template <bool kOwnsKeys>
  static HF_DEVICE Seen of(const MaskSettings& masks, const Pairs& pairs) {
    if (pairs.is_slow || pairs.edge == Edge::any) [[unlikely]] {
      return at<kOwnsKeys>(masks, pairs.sequence, pairs.corner);
    }
    return pairs.edge == Edge::diagonal ? at_diagonal<kOwnsKeys>(pairs.corner) : all();
  }

  HF_DEVICE bool operator[](int i) const { return (bits_[half_of(i)] >> place_of(i) & 1U) != 0; }

  // A bit for each 32 columns in which any of the warp's elements is seen.
  HF_DEVICE unsigned chunks_of_warp() const {
    const unsigned bits = __reduce_or_sync(gpu::kAllLanes, bits_[0] | bits_[1]);
    unsigned chunks = 0;
    HF_UNROLL
    for (unsigned chunk = 0; chunk < 4; ++chunk)
      chunks |= ((bits >> 8 * chunk & 0xFFU) != 0 ? 1U : 0U) << chunk;
    return chunks;
  }

 private:
  // A bit for each of the lane's columns that is less than `distance` past its first.
  static HF_DEVICE std::uint32_t places_before(int distance) {
    const int count = max(2 * (distance >> 3) + min(distance & 7, 2), 0);
    return __funnelshift_lc(~0U, 0, count);
  }

  std::uint32_t bits_[2];
};

}  // namespace hyperfuse::hstu
