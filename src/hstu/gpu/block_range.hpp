// The streamed tiles that an own tile meets. Those with no visible pair are skipped.
#pragma once

#include "hstu/gpu/mainloop.hpp"

namespace hyperfuse::hstu {

template <bool kOwnsKeys>
HF_HOST_DEVICE Spans spans_across(const Visibility& visibility, Range own) {
  return kOwnsKeys ? visibility.queries_that_see(own) : visibility.keys_seen_by(own);
}

// The mask that a tile needs.
enum class Edge : std::uint8_t { none, diagonal, any };

struct alignas(8) StreamedTile {
  int first;  // A position.
  Edge edge;
  bool is_last;
};

template <bool kOwnsKeys, int kOwnRows, int kStreamedRows>
class Walk {
 public:
  HF_HOST_DEVICE Walk(const MaskSettings& masks, const OwnTile& tile) {
    const Sequence& sequence = tile.sequence;
    const Visibility visibility(masks, sequence.length, sequence.targets);
    const Range own{tile.first, smaller(tile.first + kOwnRows, sequence.length)};
    Range streamed{kOwnsKeys ? sequence.first_query : 0, sequence.length};
    if (!kOwnsKeys && tile.slice != OwnTile::kAllSlices) {
      streamed = keys_of_slice(sequence, tile.slice);
    }
    spans_ = spans_across<kOwnsKeys>(visibility, own).within(streamed);
    unmasked_ = kOwnsKeys ? visibility.queries_that_see_all(own) : visibility.keys_seen_by_all(own);
    edge_ = visibility.is_only_causal(own) ? Edge::diagonal : Edge::any;
    // Rows past the end are loaded as zeros, so they need no mask.
    if (unmasked_.end >= sequence.length) unmasked_.end = kNowhere;
    // If there is nothing to see, one masked tile makes the result zero.
    const int first = tile_from(streamed.begin);
    next_ = first == kNowhere ? streamed.begin : first;
  }

  // Not to be called after the last.
  HF_HOST_DEVICE StreamedTile take() {
    const int first = next_;
    next_ = first + kStreamedRows;
    if (next_ >= unbroken_end_) next_ = tile_from(next_);
    return {.first = first,
            .edge = unmasked_.holds({first, first + kStreamedRows}) ? Edge::none : edge_,
            .is_last = next_ == kNowhere};
  }

 private:
  // Whole tiles on from `start`.
  HF_HOST_DEVICE int tile_from(int start) {
    const int position = spans_.next(start);
    unbroken_end_ = spans_.end_of_part_at(position);
    return position == kNowhere ? kNowhere : position - (position - start) % kStreamedRows;
  }

  Spans spans_;
  Range unmasked_;
  Edge edge_;
  int next_;
  int unbroken_end_;  // Up to here no tile is skipped.
};

}  // namespace hyperfuse::hstu
