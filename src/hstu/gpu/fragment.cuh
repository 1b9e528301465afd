// A warp's fragment of a score tile: 16 rows of M by some columns of N, in the accumulator layout
// of ptx/mma.cuh. Each lane has two rows, and two of every eight columns.
#pragma once

#include <cstdint>

#include "gpu/launch.cuh"
#include "hstu/gpu/block_range.hpp"

namespace hyperfuse::hstu {

inline constexpr int kWarpRows = 16;

// Element i is number `index_in_row(i)` in the lane's row `half_of(i)`.
HF_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
HF_DEVICE constexpr int index_in_row(int i) { return i / 4 * 2 + i % 2; }

// Element i is 8 half_of(i) rows and `column_of(i)` columns from the lane's first.
HF_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
HF_DEVICE int first_lane_row() { return gpu::lane_index() / 4; }
HF_DEVICE int first_lane_column() { return gpu::lane_index() % 4 * 2; }

// The M and N positions of the lane's first element.
struct FragmentCoord {
  int m, n;

  HF_DEVICE FragmentCoord(int first_row, int first_column)
      : m(first_row + first_lane_row()), n(first_column + first_lane_column()) {}
};

// What masks and biases need to know about a lane's fragment.
struct Fragment {
  const Sequence& sequence;
  int head;
  FragmentCoord coord;
  bool is_generic;  // Its bias or mask values take the generic, element-wise path.
  MaskMode mask_mode;
};

// Which of the lane's elements are visible, for tiles of up to 128 columns.
class MaskBits {
 public:
  static HF_DEVICE MaskBits all() {
    MaskBits mask;
    mask.bits_[0] = mask.bits_[1] = ~0U;
    return mask;
  }

  template <bool kIsKvPass>
  static HF_DEVICE MaskBits general(const MaskSettings& masks, const Sequence& sequence,
                                    FragmentCoord coord) {
    const Visibility visibility(masks, sequence.length, sequence.targets);
    const Range rows{kIsKvPass ? 0 : sequence.first_query, sequence.length};
    MaskBits mask;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Range row{coord.m + 8 * half, coord.m + 8 * half + 1};
      const RangeSet ranges = visible_n_ranges<kIsKvPass>(visibility, row);
      std::uint32_t bits = 0;
      HF_UNROLL
      for (int part = 0; part < RangeSet::kParts; ++part) {
        bits |= columns_before(ranges.parts[part].end - coord.n) &
                ~columns_before(ranges.parts[part].begin - coord.n);
      }
      mask.bits_[half] = rows.holds(row) ? bits : 0;
    }
    return mask;
  }

  // The fast form for MaskMode::causal. Positions past the sequence's end may count as visible.
  template <bool kIsKvPass>
  static HF_DEVICE MaskBits causal(FragmentCoord coord) {
    MaskBits mask;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int distance = coord.m + 8 * half - coord.n;
      mask.bits_[half] = kIsKvPass ? ~columns_before(distance) : columns_before(distance + 1);
    }
    return mask;
  }

  // The generic path loads only visible entries, so it needs the exact mask.
  template <bool kIsKvPass>
  static HF_DEVICE MaskBits of(const MaskSettings& masks, const Fragment& fragment) {
    if (fragment.is_generic || fragment.mask_mode == MaskMode::general) [[unlikely]] {
      return general<kIsKvPass>(masks, fragment.sequence, fragment.coord);
    }
    return fragment.mask_mode == MaskMode::causal ? causal<kIsKvPass>(fragment.coord) : all();
  }

  HF_DEVICE bool operator[](int i) const {
    return (bits_[half_of(i)] >> index_in_row(i) & 1U) != 0;
  }

  // One bit for each chunk of 32 columns in which the warp has a visible element.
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
  static HF_DEVICE std::uint32_t columns_before(int distance) {
    const int count = max(2 * (distance >> 3) + min(distance & 7, 2), 0);
    return __funnelshift_lc(~0U, 0, count);
  }

  std::uint32_t bits_[2];
};

}  // namespace hyperfuse::hstu
