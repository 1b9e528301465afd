// What can be wrong with the values in a call's tensors. The CPU looks before it runs a call. A GPU
// looks where a kernel has met something, so both give one message.
#pragma once

#include "core/offsets.hpp"
#include "hstu/common/timestamps.hpp"

namespace hyperfuse::hstu {

// bad_values.cpp shows which numbers each one has.
enum class Bad : std::uint8_t {
  seq_offsets = 1,
  q_offsets,
  page_offsets,
  offsets_of_x,
  seq_lengths,
  q_lengths,
  cached_lengths,
  last_page_lengths,
  surplus_queries,
  num_targets,
  num_contexts,
  max_seq_len,
  table_width,
  page,
  timestamps,
  query_timestamps,
  event_time,
  bucket,
  k_scale,
  v_scale,
  k_saturates,
  v_saturates,
  slot_length,
  slot_capacity,
  slot_writer,
  slot_lengths_differ,
  no_block,
  other_block,
  new_counts,
  not_stored,
  writer,
  options,
  lookahead
};

// Throws its message.
[[noreturn]] void reject_value(const BadValue& bad);

inline void reject_if(const BadValue& found) {
  if (found) reject_value(found);
}

// Checks the rows from `begin` to `end`, in steps that let a GPU's threads share them.
HF_HOST_DEVICE BadValue bad_time(Bad kind, const TimeVector& times, std::int64_t begin,
                                 std::int64_t end, int step = 1) {
  HF_NO_UNROLL
  for (std::int64_t row = begin; times.is_floating() && row < end; row += step) {
    if (!times.is_valid(row)) return bad(kind, row, 0, 0, 0, times.stored<double>(row));
  }
  return {};
}

}  // namespace hyperfuse::hstu
