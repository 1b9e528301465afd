// Which keys a query sees, as ranges of positions. docs/hstu.md states the rule pair by pair, and
// the tests hold the two against each other. Positions count from the start of the sequence.
#pragma once

#include <climits>

#include "core/portable.hpp"

namespace hyperfuse::hstu {

inline constexpr int kNowhere = INT_MAX;

// From `begin` up to, and without, `end`. It is empty if `end` is not above `begin`.
struct Range {
  int begin = 0, end = 0;

  HF_HOST_DEVICE int size() const { return end - begin; }
  HF_HOST_DEVICE bool holds(Range other) const { return begin <= other.begin && other.end <= end; }

  HF_HOST_DEVICE Range within(Range other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }
};

// A union of ranges, which may overlap.
struct Spans {
  static constexpr int kParts = 3;

  Range parts[kParts];

  // The first position from `from` on.
  HF_HOST_DEVICE int next(int from) const {
    int found = kNowhere;
    HF_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const int position = larger(parts[i].begin, from);
      if (position < parts[i].end) found = smaller(found, position);
    }
    return found;
  }

  // Of the parts that hold it, the furthest; 0 if none does.
  HF_HOST_DEVICE int end_of_part_at(int position) const {
    int end = 0;
    HF_UNROLL
    for (int i = 0; i < kParts; ++i) {
      if (parts[i].begin <= position && position < parts[i].end) end = larger(end, parts[i].end);
    }
    return end;
  }

  HF_HOST_DEVICE bool holds(int position) const { return next(position) == position; }

  HF_HOST_DEVICE Spans within(Range range) const {
    return {{parts[0].within(range), parts[1].within(range), parts[2].within(range)}};
  }
};

// Each count is at most 2^30, and 0 turns it off.
struct MaskSettings {
  bool causal;
  int window;     // max_attn_len
  int full_tail;  // min_full_attn_seq_len
  int context;    // contextual_seq_len
};

// A sequence is its history, which starts with the context, and then its targets. Distances are
// measured between *places*: all the context shares one, and so do all the targets.
//
// Every range that is passed in holds at least one position, and none past the sequence's end.
class Visibility {
 public:
  HF_HOST_DEVICE Visibility(const MaskSettings& settings, int length, int targets)
      : causal_(settings.causal),
        length_(length),
        window_(settings.window > 0 ? settings.window : length),
        context_(settings.context),
        first_place_(larger(settings.context - 1, 0)),
        history_(length - targets) {
    // With no place left for the history, each position sees only itself.
    if (history_ <= first_place_) history_ = first_place_ = context_ = 0;
    tail_ = settings.full_tail > 0 ? start_of(history_ - settings.full_tail) : length;
  }

  // What any of the queries sees. That is exact for one query, and may be more for several.
  HF_HOST_DEVICE Spans keys_seen_by(Range queries) const {
    const int last = queries.end - 1;
    const int last_of_history = smaller(last, history_ - 1);
    int end = causal_ ? last_of_history + 1 : after(last_of_history, reach(last_of_history));
    if (queries.begin >= history_) end = history_;
    if (queries.begin < context_) end = larger(end, history_);
    return {{{before(queries.begin, reach(last)), end}, queries, {}}};
  }

  // The same for the queries that see any of the keys.
  HF_HOST_DEVICE Spans queries_that_see(Range keys) const {
    if (keys.begin >= history_) {
      const Range history{smaller(before(history_, window_), tail_), causal_ ? 0 : history_};
      return {{history, keys, {}}};
    }
    const Range near{causal_ ? keys.begin : before(keys.begin, window_),
                     after(smaller(keys.end, history_) - 1, window_)};
    return {{{0, context_}, near, {causal_ ? larger(tail_, keys.begin) : tail_, length_}}};
  }

  // Keys that each of the queries sees, though maybe not all such keys. They need no mask.
  HF_HOST_DEVICE Range keys_seen_by_all(Range queries) const {
    const int first = queries.begin;
    const int end = causal_ ? first + 1 : after(first, reach(first));
    return {before(queries.end - 1, reach(first)),
            queries.end > history_ ? smaller(end, history_) : end};
  }

  HF_HOST_DEVICE Range queries_that_see_all(Range keys) const {
    if (keys.end > history_) return {};
    const int end = after(keys.begin, window_);
    return {causal_ ? keys.end - 1 : before(keys.end - 1, window_), end >= tail_ ? length_ : end};
  }

  // Whether these positions, as queries and as keys, follow the causal rule and no other.
  HF_HOST_DEVICE bool is_only_causal(Range own) const {
    return causal_ && window_ >= length_ && context_ == 0 && own.end <= history_;
  }

 private:
  HF_HOST_DEVICE int place_of(int position) const {
    return smaller(larger(position, first_place_), history_);
  }

  HF_HOST_DEVICE int start_of(int place) const { return place <= first_place_ ? 0 : place; }
  HF_HOST_DEVICE int reach(int query) const { return query >= tail_ ? length_ : window_; }

  // The bounds of the positions that are at most `distance` places from this one.
  HF_HOST_DEVICE int before(int position, int distance) const {
    return start_of(place_of(position) - distance);
  }

  HF_HOST_DEVICE int after(int position, int distance) const {
    const int place = place_of(position);
    return distance >= history_ - place ? length_ : place + distance + 1;
  }

  bool causal_;
  int length_, window_, context_;
  int first_place_;  // The context's.
  int history_;      // Its length, which is also the targets' place.
  int tail_;         // The first query that has no window.
};

}  // namespace hyperfuse::hstu
