// Split-KV. A few queries on a long history would occupy only one block a head, so its keys are
// split among several blocks. The splits depend on that sequence alone, and so do its bits.
#pragma once

#include <cstdint>

#include "core/call.hpp"
#include "hstu/attention/gpu/params.hpp"

namespace hyperfuse::hstu {

inline constexpr int kSplitKeys = 1024;  // The last split also takes the remainder.
inline constexpr int kMaxSplitQueries = 64;

// The lengths are on the device, so this says only that some sequence might be split.
inline bool may_split_kv(const AttentionParams& problem) {
  return !problem.is_backward && problem.batch.q_offsets &&
         problem.batch.key_rows >= 2 * kSplitKeys;
}

// 1 if the sequence is not split.
HF_HOST_DEVICE int num_splits(const Sequence& sequence, int most_queries) {
  const int queries = sequence.length - sequence.first_query;
  return queries > 0 && queries <= most_queries ? larger(sequence.length / kSplitKeys, 1) : 1;
}

HF_HOST_DEVICE Range keys_of_split(const Sequence& sequence, int split) {
  const int begin = split * kSplitKeys;
  return {begin, sequence.length - begin < 2 * kSplitKeys ? sequence.length : begin + kSplitKeys};
}

// Each split's partial result: [rows of k / kSplitKeys, heads, queries, width].
struct SplitKvPartials {
  float* values = nullptr;
  int queries = 0;  // A sequence with more queries is not split.
  int width = 0;

  // No two splits start in the same kSplitKeys rows, so that index is unique.
  HF_HOST_DEVICE float* at(const Sequence& sequence, int split, int head, int heads) const {
    const std::int64_t run = sequence.k_row_offset / kSplitKeys + split;
    return values + (run * heads + head) * queries * width;
  }
};

// Queues the kernel that adds the partials, in order, into `out`.
void combine_splits(const GpuAttentionParams& problem, const SplitKvPartials& sums,
                    const int* scheduled_tiles, Call& call);

}  // namespace hyperfuse::hstu
