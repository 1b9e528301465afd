// Which keys a query sees, as ranges of positions. docs/hstu.md states the rule pair by pair, and
// the tests hold the two against each other. Positions count from the start of the sequence.
#pragma once

#include <climits>

#include "core/portable.hpp"
#include "core/range.hpp"

namespace hyperfuse::hstu {

inline constexpr int kNoPosition = INT_MAX;

// A union of ranges, which may overlap.
struct RangeSet {
  static constexpr int kParts = 3;

  Range parts[kParts];

  // The first position in the set at or after `from`, or kNoPosition.
  HF_HOST_DEVICE int next(int from) const {
    int found = kNoPosition;
    HF_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const int position = larger(parts[i].begin, from);
      if (position < parts[i].end) found = smaller(found, position);
    }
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
  int context;  // contextual_seq_len
};

// A sequence is its history, which starts with the context, and then its targets. Distances are
// measured between ids: all context positions share one id, and so do all targets.
//
// Ranges passed in must be non-empty and inside the sequence.
class Visibility {
 public:
  HF_HOST_DEVICE Visibility(const MaskSettings& settings, int length, int targets)
      : causal_(settings.causal),
        length_(length),
        window_(settings.window > 0 ? settings.window : length),
        context_(settings.context),
        first_id_(larger(settings.context - 1, 0)),
        history_(length - targets) {
    // If the context and the targets leave no id for the history, each position sees only itself.
    if (history_ <= first_id_) history_ = first_id_ = context_ = 0;
    tail_ = settings.min_full_attn_seq_len > 0 ? start_of(history_ - settings.min_full_attn_seq_len)
                                               : length;
  }

  // The keys that any of the queries sees: exact for one query, and a superset for several.
  HF_HOST_DEVICE RangeSet keys_seen_by(Range queries) const {
    const int last = queries.end - 1;
    const int last_of_history = smaller(last, history_ - 1);
    int end = causal_ ? last_of_history + 1 : after(last_of_history, reach(last_of_history));
    if (queries.begin >= history_) end = history_;
    if (queries.begin < context_) end = larger(end, history_);
    return {{{before(queries.begin, reach(last)), end}, queries, {}}};
  }

  // The same for the queries that see any of the keys.
  HF_HOST_DEVICE RangeSet queries_that_see(Range keys) const {
    if (keys.begin >= history_) {
      const Range history{smaller(before(history_, window_), tail_), causal_ ? 0 : history_};
      return {{history, keys, {}}};
    }
    const Range near{causal_ ? keys.begin : before(keys.begin, window_),
                     after(smaller(keys.end, history_) - 1, window_)};
    return {{{0, context_}, near, {causal_ ? larger(tail_, keys.begin) : tail_, length_}}};
  }

  // A subset of the keys that all of the queries see. Those need no mask.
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
  HF_HOST_DEVICE bool is_only_causal(Range rows) const {
    return causal_ && window_ >= length_ && context_ == 0 && rows.end <= history_;
  }

 private:
  HF_HOST_DEVICE int id_of(int position) const {
    return smaller(larger(position, first_id_), history_);
  }

  HF_HOST_DEVICE int start_of(int id) const { return id <= first_id_ ? 0 : id; }
  HF_HOST_DEVICE int reach(int query) const { return query >= tail_ ? length_ : window_; }

  // The bounds of the positions whose ids are within `distance` of this position's.
  HF_HOST_DEVICE int before(int position, int distance) const {
    return start_of(id_of(position) - distance);
  }

  HF_HOST_DEVICE int after(int position, int distance) const {
    const int id = id_of(position);
    return distance >= history_ - id ? length_ : id + distance + 1;
  }

  bool causal_;
  int length_, window_, context_;
  int first_id_;  // The id of the context.
  int history_;   // The history's length, which is also the id of the targets.
  int tail_;      // The first query that has no window.
};

}  // namespace hyperfuse::hstu
