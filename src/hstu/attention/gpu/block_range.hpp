// The N tiles that the mainloop visits for one M tile. Fully masked tiles are skipped.
#pragma once

#include "hstu/attention/gpu/mainloop.hpp"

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
  bool has_key_ranges = false;  // They hide some of it too.
  int sharer = 0;               // In a KV pass: which of the heads that share the key head.
};

template <bool kIsKvPass, int kBlockM, int kBlockN>
class BlockRange {
 public:
  // A KV pass visits each N tile once for each of `sharers` heads.
  HF_HOST_DEVICE BlockRange(const MaskSettings& masks, const MTile& tile,
                            const BlockMask* block_mask = nullptr, int sharers = 1)
      : sharers_(kIsKvPass ? sharers : 1) {
    const Sequence& sequence = tile.sequence;
    const Visibility visibility(masks, sequence);
    const Range rows{tile.first, smaller(tile.first + kBlockM, sequence.length)};
    Range columns{kIsKvPass ? sequence.first_query : 0, sequence.length};
    if (!kIsKvPass && tile.split != MTile::kNoSplit) {
      columns = keys_of_split(sequence, tile.split);
    }
    // The producer waits for this before each work tile's first load, so the usual mask is quick.
    if (visibility.is_causal_past_context(rows) &&
        (kIsKvPass || rows.begin >= visibility.context())) {
      const Range visible = kIsKvPass ? Range{rows.begin, sequence.length} : Range{0, rows.end};
      causal_from_ = kIsKvPass ? visibility.context() : 0;
      ranges_ = {{visible.within(columns), Range{0, causal_from_}.within(columns), {}}};
      unmasked_ = kIsKvPass ? Range{rows.end - 1, sequence.length} : Range{0, rows.begin + 1};
    } else {
      ranges_ = visible_n_ranges<kIsKvPass>(visibility, rows).within(columns);
      unmasked_ =
          kIsKvPass ? visibility.queries_that_see_all(rows) : visibility.keys_seen_by_all(rows);
      causal_from_ = kNoPosition;
    }
    // Rows past the end are loaded as zeros, so they need no mask.
    if (unmasked_.end >= sequence.length) unmasked_.end = kNoPosition;
    // If nothing is visible, one fully masked tile makes the result zero.
    const int first = tile_from(columns.begin, block_mask);
    next_ = first == kNoPosition ? columns.begin : first;
  }

  // Must not be called after a tile with `is_last`. The caller has no registers to spare for
  // keeping `block_mask` here.
  HF_HOST_DEVICE NTile next(const BlockMask* block_mask = nullptr) {
    const int first = next_;
    const int sharer = sharer_;
    sharer_ = sharer + 1 < sharers_ ? sharer + 1 : 0;
    if (sharer_ == 0) {
      next_ = first + kBlockN;
      if (next_ >= contiguous_end_) next_ = tile_from(next_, block_mask);
    }
    const MaskMode mask_mode = first >= causal_from_ ? MaskMode::causal : MaskMode::general;
    return {.first = first,
            .mask_mode = unmasked_.holds({first, first + kBlockN}) ? MaskMode::none : mask_mode,
            .is_last = next_ == kNoPosition,
            .has_key_ranges = block_mask != nullptr && !block_mask->is_full(first),
            .sharer = sharer};
  }

 private:
  // The next tile with a visible position, on the grid of tiles that begins at `start`.
  HF_HOST_DEVICE int tile_from(int start, const BlockMask* block_mask) {
    int position = ranges_.next(start);
    contiguous_end_ = block_mask == nullptr ? ranges_.end_of_part_at(position) : 0;
    HF_NO_UNROLL
    while (block_mask != nullptr && position != kNoPosition) {
      const int allowed = block_mask->next(position);
      if (allowed == position) break;
      position = ranges_.next(allowed);
    }
    return position == kNoPosition ? kNoPosition : position - (position - start) % kBlockN;
  }

  int sharers_, sharer_ = 0;
  RangeSet ranges_;
  Range unmasked_;
  int causal_from_;  // Tiles from here on need only the causal mask.
  int next_;
  int contiguous_end_;  // No tile before this position is skipped.
};

}  // namespace hyperfuse::hstu
