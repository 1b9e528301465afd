// A few queries against a long history would keep only one block a head busy. Such a history is cut
// into *slices*, each for a block of its own. The cuts depend on that sequence alone, so its bits
// do not depend on the batch.
#pragma once

#include <cstdint>

#include "core/call.hpp"
#include "hstu/params.hpp"

namespace hyperfuse::hstu {

inline constexpr int kSliceKeys = 1024;  // The last slice also takes what is left over.
inline constexpr int kMostSlicedQueries = 64;

// 1 if it is not cut.
HF_HOST_DEVICE int slices_of(const Sequence& sequence, int most_queries) {
  const int queries = sequence.length - sequence.first_query;
  return queries > 0 && queries <= most_queries ? larger(sequence.length / kSliceKeys, 1) : 1;
}

HF_HOST_DEVICE Range keys_of_slice(const Sequence& sequence, int slice) {
  const int begin = slice * kSliceKeys;
  return {begin, sequence.length - begin < 2 * kSliceKeys ? sequence.length : begin + kSliceKeys};
}

// Each slice's part of `out`: [rows of k / kSliceKeys, heads, queries, width].
struct SliceSums {
  float* values = nullptr;
  int queries = 0;  // A sequence with more is not cut.
  int width = 0;

  // No two slices start in the same run of kSliceKeys rows.
  HF_HOST_DEVICE float* at(const Sequence& sequence, int slice, int head, int heads) const {
    const std::int64_t run = sequence.key_shift / kSliceKeys + slice;
    return values + (run * heads + head) * queries * width;
  }
};

// Queues the kernel that adds them up, in order, into `out`.
void add_slices(const Attention& problem, const SliceSums& sums, Call& call);

}  // namespace hyperfuse::hstu
