// A checked call of `cache_rows`.
#pragma once

#include <cstdint>

#include "core/call.hpp"
#include "hstu/common/bad_values.hpp"
#include "hstu/common/cache.hpp"

namespace hyperfuse::hstu {

// One sequence's cached length, and the rows of its new items.
struct CacheSlot {
  std::int64_t cached, begin, end, targets;

  HF_HOST_DEVICE std::int64_t length() const { return cached + (end - begin); }
  HF_HOST_DEVICE std::int64_t kept() const {
    return length() - targets > cached ? length() - targets : cached;
  }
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
  const std::int64_t *checksum, *writer;
  Integers earlier_lengths;
  Lookahead lookahead;

  HF_HOST_DEVICE CacheSlot slot(int index) const {
    return {lengths[index], seq_offsets[index], seq_offsets[index + 1],
            num_targets ? num_targets[index] : 0};
  }

  // Thread `first` of `step` looks at its share. The offsets must be valid.
  HF_HOST_DEVICE BadValue bad_slot(int index, bool is_stale, int first = 0, int step = 1) const {
    const CacheSlot own = slot(index);
    if (!own.is_length_valid(capacity)) return bad(Bad::slot_length, index, own.cached, capacity);
    if (is_stale && own.cached > 0) return bad(Bad::slot_writer, index);
    const std::int64_t length = own.length();
    if (length > capacity) return bad(Bad::slot_capacity, index, length, capacity);
    if (length > longest) return bad(Bad::max_seq_len, index, length, longest);
    if (!own.are_targets_valid()) return bad(Bad::num_targets, index, own.targets, length);
    if (changes_cached(lookahead, own.cached, own.end - own.begin, own.kept() - own.cached))
      return bad(Bad::lookahead, index, own.cached);
    if (earlier_lengths && earlier_lengths[index] != own.kept())
      return bad(Bad::slot_lengths_differ, index, own.kept(), earlier_lengths[index]);
    const BadValue found = bad_time(Bad::timestamps, timestamps, own.begin + first, own.end, step);
    return found ? found
                 : bad_time(Bad::query_timestamps, query_timestamps, own.begin + first, own.end,
                            step);
  }

  HF_HOST_DEVICE std::int64_t spare_row() const { return sequences * capacity; }

  HF_HOST_DEVICE std::int64_t cache_row(int index, const CacheSlot& slot, std::int64_t row) const {
    return index * capacity + slot.cached + (row - slot.begin);
  }

  HF_HOST_DEVICE void write_row(std::int64_t row, std::int64_t cache_row) const {
    cache_rows[row] = cache_row;
    if (timestamps) times[row] = timestamps[row];
  }

  HF_HOST_DEVICE void write_lengths(int index, const CacheSlot& slot, bool is_valid,
                                    bool is_stale) const {
    seq_lengths[index] = is_valid ? slot.length() : -1;
    kept_lengths[index] = is_valid ? slot.kept() : slot.cached * (is_stale ? 0 : 1);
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
