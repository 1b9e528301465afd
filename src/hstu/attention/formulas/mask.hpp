// Which keys a query sees, as ranges of positions. docs/hstu.md states the rule pair by pair, and
// the tests hold the two against each other. Positions count from the start of the sequence.
#pragma once

#include <climits>

#include "core/fast_divmod.hpp"
#include "core/range.hpp"
#include "hstu/attention/formulas/seqlen.hpp"

namespace hyperfuse::hstu {

inline constexpr int kNoPosition = INT_MAX;

// The first position in the range at or after `from`, or kNoPosition.
HF_HOST_DEVICE int next_in(Range range, int from) {
  const int position = larger(range.begin, from);
  return position < range.end ? position : kNoPosition;
}

// A union of ranges, which may overlap.
struct RangeSet {
  static constexpr int kParts = 3;

  Range parts[kParts];

  // The first position in the set at or after `from`, or kNoPosition.
  HF_HOST_DEVICE int next(int from) const {
    int found = kNoPosition;
    HF_UNROLL
    for (int i = 0; i < kParts; ++i) found = smaller(found, next_in(parts[i], from));
    return found;
  }

  // The largest end among the parts that contain `position`; 0 if none does.
  HF_HOST_DEVICE int end_of_part_at(int position) const {
    int end = 0;
    HF_UNROLL
    for (int i = 0; i < kParts; ++i) {
      if (parts[i].begin <= position && position < parts[i].end) end = larger(end, parts[i].end);
    }
    return end;
  }

  HF_HOST_DEVICE bool holds(int position) const { return next(position) == position; }

  HF_HOST_DEVICE RangeSet within(Range range) const {
    return {{parts[0].within(range), parts[1].within(range), parts[2].within(range)}};
  }
};

// Each count is at most 2^30, and 0 turns it off.
struct MaskSettings {
  bool causal;
  int window;  // max_attn_len
  int min_full_attn_seq_len;
  FastDivmod target_group = {};  // Its size, which is 1 without groups.
};

// A sequence is its history, which starts with the context, and then its targets. Distances are
// measured between ids: all context positions share one id, and so do all targets, but for
// their places in their groups.
//
// The ranges of one position are exact, except where a window or the context meets groups. They are
// then supersets, `has_exact_ranges` is false, and `sees` decides.
//
// Queries beyond the number of keys have negative positions, and ids below the context's.
//
// Ranges passed in must be non-empty and inside the sequence. Those of queries may start before it.
class Visibility {
 public:
  HF_HOST_DEVICE Visibility(const MaskSettings& settings, const Sequence& sequence)
      : causal_(settings.causal),
        has_groups_(settings.target_group.divisor() > 1 && sequence.targets > 1),
        group_(settings.target_group),
        length_(sequence.length),
        window_(settings.window > 0 ? settings.window : kNoWindow),
        context_(sequence.context),
        first_id_(larger(sequence.context - 1, 0)),
        history_(sequence.length - sequence.targets) {
    // If the context and the targets leave no id for the history, all positions have the targets'.
    // Without groups, each then sees only itself.
    if (history_ <= first_id_) history_ = first_id_ = context_ = has_groups_ ? history_ : 0;
    tail_ = settings.min_full_attn_seq_len > 0 ? start_of(history_ - settings.min_full_attn_seq_len)
                                               : length_;
  }

  HF_HOST_DEVICE bool has_exact_ranges() const { return exact_until() == length_; }

  HF_HOST_DEVICE bool sees(int query, int key) const {
    const int query_place = place_in_group(query);
    const int key_place = place_in_group(key);
    if (smaller(query, key) >= history_ && query - query_place != key - key_place) return false;
    int distance = id_of(query) + query_place - (id_of(key) + key_place);
    if (!causal_ && distance < 0) distance = -distance;
    return query == key || (distance > 0 && distance <= reach(query)) ||
           (query >= 0 && query < context_ && id_of(key) < history_);
  }

  // The keys that any of the queries sees. For several queries it is a superset.
  HF_HOST_DEVICE RangeSet keys_seen_by(Range queries) const {
    const int last = queries.end - 1;
    const int last_of_history = smaller(last, history_ - 1);
    int end = causal_ ? last_of_history + 1 : after(last_of_history, reach(last_of_history));
    if (queries.begin >= history_) end = history_;
    if (last >= 0 && larger(queries.begin, 0) < context_) end = larger(end, history_);
    const Range own{larger(group_begin(queries.begin), 0), causal_ ? queries.end : group_end(last)};
    return {{{larger(before(queries.begin, reach(last)), 0), end}, own, {}}};
  }

  // The same for the queries that see any of the keys.
  HF_HOST_DEVICE RangeSet queries_that_see(Range keys) const {
    if (keys.begin >= history_) {
      const Range history{smaller(before(history_, window_), tail_),
                          causal_ ? -kNoWindow : history_};
      const Range own{causal_ ? keys.begin : group_begin(keys.begin), group_end(keys.end - 1)};
      return {{history, own, {}}};
    }
    const Range near{causal_ ? keys.begin : before(keys.begin, window_),
                     after(smaller(keys.end, history_) - 1, window_)};
    return {{{0, context_}, near, {causal_ ? larger(tail_, keys.begin) : tail_, length_}}};
  }

  // A subset of the keys that all of the queries see. Those need no mask.
  HF_HOST_DEVICE Range keys_seen_by_all(Range queries) const {
    if (queries.end > exact_until()) return {};
    const int first = queries.begin;
    const int end = causal_ ? first + 1 : after(first, reach(first));
    return {larger(before(queries.end - 1, reach(first)), 0),
            smaller(end, queries.end > history_ ? history_ : exact_until())};
  }

  HF_HOST_DEVICE Range queries_that_see_all(Range keys) const {
    if (keys.end > history_) return {};
    const int end = after(keys.begin, window_);
    return {causal_ ? keys.end - 1 : before(keys.end - 1, window_),
            smaller(end >= tail_ ? length_ : end, exact_until())};
  }

  // Whether these positions, as queries and as keys, follow the causal rule and no other, but for
  // the queries in the context.
  HF_HOST_DEVICE bool is_causal_past_context(Range rows) const {
    return causal_ && window_ >= length_ && first_id_ < history_ && rows.end <= history_;
  }

  HF_HOST_DEVICE int context() const { return context_; }

 private:
  static constexpr int kNoWindow = kMaxCount;

  // The ranges are exact for pairs of positions before this one.
  HF_HOST_DEVICE int exact_until() const {
    if (!has_groups_) return length_;
    if (history_ > 0 && first_id_ == history_) return 0;
    const bool has_window = window_ < length_ && (!causal_ || tail_ > history_);
    return has_window ? history_ : length_;
  }

  HF_HOST_DEVICE int place_in_group(int position) const {
    return has_groups_ ? group_.remainder(larger(position - history_, 0)) : 0;
  }

  // A position in no group is a group of its own.
  HF_HOST_DEVICE int group_begin(int position) const { return position - place_in_group(position); }

  HF_HOST_DEVICE int group_end(int position) const {
    if (!has_groups_ || position < history_) return position + 1;
    return smaller(group_begin(position) + group_.divisor(), length_);
  }

  HF_HOST_DEVICE int id_of(int position) const {
    return smaller(larger(position, first_id_), history_) + smaller(position, 0);
  }

  HF_HOST_DEVICE int start_of(int id) const { return id <= first_id_ ? id - first_id_ : id; }
  HF_HOST_DEVICE int reach(int query) const { return query >= tail_ ? kNoWindow : window_; }

  // The bounds of the positions whose ids are within `distance` of this position's.
  HF_HOST_DEVICE int before(int position, int distance) const {
    return start_of(id_of(position) - distance);
  }

  HF_HOST_DEVICE int after(int position, int distance) const {
    const int id = id_of(position);
    if (distance >= history_ - id) return length_;
    return id + distance + 1 - (id + distance < first_id_ ? first_id_ : 0);
  }

  bool causal_, has_groups_;
  FastDivmod group_;
  int length_, window_, context_;
  int first_id_;  // The id of the context.
  int history_;   // The history's length, which is also the id of the targets.
  int tail_;      // The first query that has no window.
};

}  // namespace hyperfuse::hstu
