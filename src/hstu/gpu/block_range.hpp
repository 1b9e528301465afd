// The N tiles that the mainloop visits for one M tile. Fully masked tiles are skipped.
#pragma once

#include "hstu/gpu/mainloop.hpp"

namespace hyperfuse::hstu {

template <bool kIsKvPass>
HF_HOST_DEVICE RangeSet visible_n_ranges(const Visibility& visibility, Range rows) {
  return kIsKvPass ? visibility.queries_that_see(rows) : visibility.keys_seen_by(rows);
}

// How a tile must be masked: not at all, by the causal rule alone, or by the full rule.
enum class MaskMode : std::uint8_t { none, causal, general };

struct alignas(8) NTile {
  int first;  // Its first position in the sequence.
  MaskMode mask_mode;
  bool is_last;
};

template <bool kIsKvPass, int kBlockM, int kBlockN>
class BlockRange {
 public:
  HF_HOST_DEVICE BlockRange(const MaskSettings& masks, const MTile& tile) {
    const Sequence& sequence = tile.sequence;
    const Visibility visibility(masks, sequence.length, sequence.targets);
    const Range rows{tile.first, smaller(tile.first + kBlockM, sequence.length)};
    Range columns{kIsKvPass ? sequence.first_query : 0, sequence.length};
    if (!kIsKvPass && tile.split != MTile::kNoSplit) {
      columns = keys_of_split(sequence, tile.split);
    }
    ranges_ = visible_n_ranges<kIsKvPass>(visibility, rows).within(columns);
    unmasked_ =
        kIsKvPass ? visibility.queries_that_see_all(rows) : visibility.keys_seen_by_all(rows);
    mask_mode_ = visibility.is_only_causal(rows) ? MaskMode::causal : MaskMode::general;
    // Rows past the end are loaded as zeros, so they need no mask.
    if (unmasked_.end >= sequence.length) unmasked_.end = kNoPosition;
    // If nothing is visible, one fully masked tile makes the result zero.
    const int first = tile_from(columns.begin);
    next_ = first == kNoPosition ? columns.begin : first;
  }

  // Must not be called after a tile with `is_last`.
  HF_HOST_DEVICE NTile next() {
    const int first = next_;
    next_ = first + kBlockN;
    if (next_ >= contiguous_end_) next_ = tile_from(next_);
    return {.first = first,
            .mask_mode = unmasked_.holds({first, first + kBlockN}) ? MaskMode::none : mask_mode_,
            .is_last = next_ == kNoPosition};
  }

 private:
  // The next tile with a visible position, on the grid of tiles that begins at `start`.
  HF_HOST_DEVICE int tile_from(int start) {
    const int position = ranges_.next(start);
    contiguous_end_ = ranges_.end_of_part_at(position);
    return position == kNoPosition ? kNoPosition : position - (position - start) % kBlockN;
  }

  RangeSet ranges_;
  Range unmasked_;
  MaskMode mask_mode_;
  int next_;
  int contiguous_end_;  // No tile before this position is skipped.
};

}  // namespace hyperfuse::hstu
