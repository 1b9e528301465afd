// Where a call's new items go in a cache of one slot for each sequence. This operator serves the
// Python layers, and is not part of the C++ API.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call.hpp"
#include "hstu/formulas/seqlen.hpp"
#include "hstu/formulas/timestamps.hpp"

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
  Output cache_rows = {};    // [rows]; B capacity, a spare row, for what belongs in no slot
  Output seq_lengths = {};   // [B], for attention; -1 for a bad sequence
  Output kept_lengths = {};  // [B], without the targets
  Output times = {};         // [rows], `timestamps` rounded down; only with those
};

void plan(const CacheRowsArgs& args, Call& call);

// One sequence's cached length, and the rows of its new items.
struct CacheSlot {
  std::int64_t cached, begin, end, targets;

  HF_HOST_DEVICE std::int64_t length() const { return cached + (end - begin); }
  HF_HOST_DEVICE bool are_targets_valid() const { return targets >= 0 && targets <= length(); }

  HF_HOST_DEVICE bool is_length_valid(std::int64_t capacity) const {
    return cached >= 0 && cached <= capacity;
  }
};

struct CacheRowsParams {
  int sequences;
  std::int64_t rows, capacity, longest;
  Integers lengths, seq_offsets, num_targets;
  TimeVector timestamps, query_timestamps;
  std::int64_t *cache_rows, *seq_lengths, *kept_lengths, *times;

  HF_HOST_DEVICE CacheSlot slot(int index) const {
    return {lengths[index], seq_offsets[index], seq_offsets[index + 1],
            num_targets ? num_targets[index] : 0};
  }

  // Its offsets must be valid. Its timestamps are not looked at.
  HF_HOST_DEVICE bool fits(const CacheSlot& slot) const {
    return slot.is_length_valid(capacity) && slot.length() <= capacity &&
           slot.length() <= longest && slot.are_targets_valid();
  }

  HF_HOST_DEVICE std::int64_t spare_row() const { return sequences * capacity; }

  HF_HOST_DEVICE std::int64_t cache_row(int index, const CacheSlot& slot, std::int64_t row) const {
    return index * capacity + slot.cached + (row - slot.begin);
  }

  HF_HOST_DEVICE void write_row(std::int64_t row, std::int64_t cache_row) const {
    cache_rows[row] = cache_row;
    if (timestamps) times[row] = timestamps[row];
  }

  HF_HOST_DEVICE void write_lengths(int index, const CacheSlot& slot, bool is_valid) const {
    seq_lengths[index] = is_valid ? slot.length() : -1;
    const bool grows = is_valid && slot.length() - slot.targets > slot.cached;
    kept_lengths[index] = grows ? slot.length() - slot.targets : slot.cached;
  }
};

// For every CPU back end. The values have been checked.
namespace reference {
void run(const CacheRowsParams& problem, Call& call);
}  // namespace reference

// For every GPU back end.
namespace sm80 {
void run(const CacheRowsParams& problem, Call& call);
}  // namespace sm80

}  // namespace hyperfuse::hstu
