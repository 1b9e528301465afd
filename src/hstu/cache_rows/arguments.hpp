// Where a call's new items go in a cache of one slot for each sequence. This operator serves the
// Python layers, and is not part of the C++ API.
#pragma once

#include "core/argument_table.hpp"

namespace hyperfuse::hstu {

// The results are int64. A bad sequence stores nothing and keeps its length.
struct CacheRowsArgs {
  Input lengths = {};      // [B], the rows in use of each slot
  Input seq_offsets = {};  // [B + 1], of the new items
  std::optional<Input> num_targets = std::nullopt;
  std::optional<Input> timestamps = std::nullopt;        // [rows]
  std::optional<Input> query_timestamps = std::nullopt;  // [rows]; only checked
  std::int64_t rows = 0;
  std::int64_t capacity = 0;
  std::int64_t longest = 0;  // The longest sequence that attention's `bias` and `mask` cover.
  // The parts of the model's checksum, and of the one that wrote the cached items. If they differ,
  // a sequence that has any is bad, and loses them.
  std::optional<Input> checksum = std::nullopt, writer = std::nullopt;
  // The previous layer's `kept_lengths`, which this layer's must equal, and its Lookahead.
  std::optional<Input> earlier_lengths = std::nullopt;
  std::int64_t lookahead = 0;
  Output cache_rows = {};    // [rows]; B capacity, a spare row, for what belongs in no slot
  Output seq_lengths = {};   // [B], for attention; -1 for a bad sequence
  Output kept_lengths = {};  // [B], without the targets
  Output times = {};         // [rows], `timestamps` rounded down; only with those
};

inline constexpr auto kCacheRows = make_operator<CacheRowsArgs>(
    "hstu_cache_rows",
    std::tuple{HF_TENSOR(lengths), HF_TENSOR(seq_offsets), HF_OPTIONAL(num_targets),
               HF_OPTIONAL(timestamps), HF_OPTIONAL(query_timestamps),
               HF_SETTING(rows).with(kSymbolic), HF_SETTING(capacity).with(kSymbolic),
               HF_SETTING(longest).with(kSymbolic), HF_ADDED(checksum), HF_ADDED(writer),
               HF_ADDED(earlier_lengths), HF_SETTING(lookahead).with(kAdded)},
    std::tuple{HF_TENSOR(cache_rows), HF_TENSOR(seq_lengths), HF_TENSOR(kept_lengths),
               HF_OPTIONAL(times)});

void plan(const CacheRowsArgs& args, Call& call);

}  // namespace hyperfuse::hstu
