// Which keys a query sees. Positions count from the start of the sequence.
#pragma once

#include "core/portable.hpp"

namespace hyperfuse::hstu {

// From `begin` up to, and without, `end`.
struct Range {
  int begin, end;
};

struct Visibility {
  bool causal;

  HF_HOST_DEVICE bool operator()(int query, int key) const { return !causal || key <= query; }

  // No key outside it is visible to any of these queries.
  HF_HOST_DEVICE Range visible_key_range(Range queries, int length) const {
    return {0, causal && queries.end < length ? queries.end : length};
  }

  // If so, a tile needs no mask. Keys past the sequence's end are the caller's concern.
  HF_HOST_DEVICE bool sees_all(Range queries, Range keys) const {
    return (*this)(queries.begin, keys.end - 1);
  }
};

}  // namespace hyperfuse::hstu
