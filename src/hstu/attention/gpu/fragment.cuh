// A warp's fragment of a score tile: 16 rows of M by some columns of N, in the layout of
// gpu/accumulator.cuh.
#pragma once

#include <cstdint>

#include "gpu/accumulator.cuh"
#include "gpu/vector.cuh"
#include "hstu/attention/gpu/block_range.hpp"

namespace hyperfuse::hstu {

using gpu::a_word_of, gpu::column_of, gpu::first_lane_column, gpu::first_lane_row, gpu::half_of,
    gpu::index_in_row, gpu::kWarpRows, gpu::step_of;

// Calls body<T, kHeadDim>() with the call's type and padded head size. sm90 takes no float32.
template <Backend kBackend, class Body>
void with_types(const AttentionParams& problem, Body body) {
  const auto with_head_size = [&]<class T>() {
    with_padded_head_size(problem,
                          [&]<int kHeadDim>() { body.template operator()<T, kHeadDim>(); });
  };
  if constexpr (kBackend == Backend::sm90) {
    gpu::with_16_bit_type(problem.dtype, with_head_size);
  } else {
    gpu::with_device_type(problem.dtype, with_head_size);
  }
}

// A mask of the bits from `begin` up to `end`, which may lie outside 0 to 32.
HF_DEVICE std::uint32_t bits_between(int begin, int end) {
  return __funnelshift_lc(~0U, 0, max(end, 0)) & ~__funnelshift_lc(~0U, 0, max(begin, 0));
}

// The M and N positions of the lane's first element.
struct FragmentCoord {
  int m, n;

  HF_DEVICE FragmentCoord(int first_row, int first_column)
      : m(first_row + first_lane_row()), n(first_column + first_lane_column()) {}
};

// What masks and biases need to know about a lane's fragment.
struct Fragment {
  const Sequence& sequence;
  int head;  // Of q.
  FragmentCoord coord;
  bool is_generic;  // Its bias or mask values take the generic, element-wise path.
  MaskMode mask_mode;
  bool has_key_ranges = false;

  HF_DEVICE bool is_masked() const { return mask_mode != MaskMode::none || has_key_ranges; }
};

// Which of the lane's elements are visible, for tiles of up to 128 columns.
class MaskBits {
 public:
  static HF_DEVICE MaskBits all() {
    MaskBits mask;
    mask.bits_[0] = mask.bits_[1] = ~0U;
    return mask;
  }

  // For a lane's two rows `m`, and its columns from `n`.
  template <bool kIsKvPass, int kColumns>
  static HF_DEVICE MaskBits general(const MaskSettings& masks, const Sequence& sequence,
                                    const int (&m)[2], int n) {
    const Visibility visibility(masks, sequence);
    const Range rows{kIsKvPass ? 0 : sequence.first_query, sequence.length};
    MaskBits mask;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Range row{m[half], m[half] + 1};
      const RangeSet ranges = visible_n_ranges<kIsKvPass>(visibility, row);
      std::uint32_t bits = 0;
      HF_UNROLL
      for (int part = 0; part < RangeSet::kParts; ++part) bits |= columns_in(ranges.parts[part], n);
      mask.bits_[half] = rows.holds(row) ? bits : 0;
    }
    if (!visibility.has_exact_ranges()) [[unlikely]] {
      HF_NO_UNROLL
      for (unsigned bit = 0; bit < kColumns / 4; ++bit) {
        const int column = n + static_cast<int>(bit / 2 * 8 + bit % 2);
        HF_UNROLL
        for (int half = 0; half < 2; ++half) {
          if (!visibility.sees(kIsKvPass ? column : m[half], kIsKvPass ? m[half] : column))
            mask.bits_[half] &= ~(1U << bit);
        }
      }
    }
    return mask;
  }

  // Hides the keys outside the ranges of the lane's two queries.
  HF_DEVICE void apply_key_ranges(const GpuAttentionParams& problem, const Sequence& sequence,
                                  const int (&queries)[2], int n) {
    std::uint32_t allowed[2] = {};
    HF_NO_UNROLL
    for (int number = 0; number < problem.key_ranges.count; ++number) {
      HF_UNROLL
      for (int half = 0; half < 2; ++half)
        allowed[half] |= columns_in(range_of(problem, sequence, queries[half], number), n);
    }
    bits_[0] &= allowed[0];
    bits_[1] &= allowed[1];
  }

  // The same in a KV pass. The eight lanes that have the same columns each find the warp's 16 keys
  // for one column of every 32, and then transpose those bits.
  template <int kColumns>
  HF_DEVICE void apply_key_ranges_transposed(const GpuAttentionParams& problem,
                                             const Sequence& sequence, FragmentCoord coord) {
    const int row = first_lane_row();
    const int first_key = coord.m - row;
    std::uint32_t pairs[2] = {};  // Of 16 bits for each 32 columns.
    HF_NO_UNROLL
    for (int number = 0; number < problem.key_ranges.count; ++number) {
      HF_UNROLL
      for (int chunk = 0; 32 * chunk < kColumns; ++chunk) {
        const Range keys =
            range_of(problem, sequence, coord.n + 32 * chunk + row / 2 * 8 + row % 2, number);
        pairs[chunk / 2] |= (bits_between(keys.begin - first_key, keys.end - first_key) & 0xFFFFU)
                            << 16 * (chunk % 2);
      }
    }
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      std::uint32_t bytes = __byte_perm(pairs[0], pairs[1], half == 0 ? 0x6420 : 0x7531);
      HF_UNROLL
      for (int distance = 1; distance < 8; distance *= 2) {
        const std::uint32_t low = ~0U / ((1U << distance) + 1);  // 0x5555..., 0x3333..., 0x0F0F...
        const std::uint32_t other = __shfl_xor_sync(gpu::kAllLanes, bytes, 4 * distance);
        bytes = (row & distance) == 0 ? (bytes & low) | (other & low) << distance
                                      : (bytes & ~low) | (other & ~low) >> distance;
      }
      bits_[half] &= bytes;
    }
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
  template <bool kIsKvPass, int kColumns>
  static HF_DEVICE MaskBits of(const GpuAttentionParams& problem, const Fragment& fragment) {
    const FragmentCoord coord = fragment.coord;
    MaskBits mask = fragment.mask_mode == MaskMode::causal ? causal<kIsKvPass>(coord) : all();
    if (fragment.is_generic || fragment.mask_mode == MaskMode::general) [[unlikely]] {
      mask = general<kIsKvPass, kColumns>(problem.masks, fragment.sequence, {coord.m, coord.m + 8},
                                          coord.n);
    }
    if (fragment.has_key_ranges) [[unlikely]] {
      if constexpr (kIsKvPass) {
        mask.apply_key_ranges_transposed<kColumns>(problem, fragment.sequence, coord);
      } else {
        mask.apply_key_ranges(problem, fragment.sequence, {coord.m, coord.m + 8}, coord.n);
      }
    }
    return mask;
  }

  HF_DEVICE bool operator[](int i) const {
    return (bits_[half_of(i)] >> index_in_row(i) & 1U) != 0;
  }

  // Without the first `columns`, a multiple of 8 below 128.
  HF_DEVICE MaskBits from(int columns) const {
    MaskBits mask;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) mask.bits_[half] = bits_[half] >> columns / 4;
    return mask;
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

  static HF_DEVICE std::uint32_t columns_in(Range range, int n) {
    return columns_before(range.end - n) & ~columns_before(range.begin - n);
  }

  // Positions that have no query get a neighbour's.
  static HF_DEVICE Range range_of(const GpuAttentionParams& problem, const Sequence& sequence,
                                  int query, int number) {
    const int position = min(max(query, sequence.first_query), sequence.length - 1);
    return problem.packed_ranges.at(sequence.q_row_offset + position, number);
  }

  std::uint32_t bits_[2];
};

}  // namespace hyperfuse::hstu
