// Finds the bad values of a batch of attention.
#pragma once

#include "hstu/attention/formulas/seqlen.hpp"
#include "hstu/common/bad_values.hpp"

namespace hyperfuse::hstu {

HF_HOST_DEVICE BadValue bad_offsets(const Batch& batch, int index) {
  const PageTable& table = batch.page_table;
  BadValue found{};
  if (!table) found = bad_offsets(Bad::seq_offsets, batch.seq_offsets, index, batch.key_rows);
  if (table.offsets) found = bad_offsets(Bad::page_offsets, table.offsets, index, table.width);
  return found ? found
               : bad_offsets(Bad::q_offsets, batch.query_offsets(), index, batch.query_rows);
}

HF_HOST_DEVICE BadValue bad_length(const Batch& batch, int index) {
  const PageTable& table = batch.page_table;
  if (table.offsets) return bad(Bad::last_page_lengths, index, table.last_page_lengths[index]);
  if (table) return bad(Bad::cached_lengths, index, table.cached_lengths[index]);
  return bad(Bad::seq_lengths, index, batch.seq_lengths[index],
             batch.seq_offsets[index + 1] - batch.seq_offsets[index]);
}

// What `Batch::read` refuses. If that is nothing, it fills `sequence`.
HF_HOST_DEVICE BadValue bad_sequence(const Batch& batch, int index, Sequence& sequence) {
  if (const BadValue found = bad_offsets(batch, index)) return found;
  const PageTable& table = batch.page_table;
  switch (batch.read(index, sequence)) {
    case SequenceError::length:
      return bad_length(batch, index);
    case SequenceError::query_length:
      return bad(Bad::q_lengths, index, batch.q_lengths[index],
                 batch.q_offsets[index + 1] - batch.q_offsets[index]);
    case SequenceError::queries:
      return bad(Bad::surplus_queries, index, sequence.length - sequence.first_query,
                 sequence.length);
    case SequenceError::targets:
      return bad(Bad::num_targets, index, table ? table.targets(index) : batch.num_targets[index],
                 sequence.length);
    case SequenceError::context:
      return bad(Bad::num_contexts, index, batch.num_contexts[index]);
    case SequenceError::too_long:
      if (!table) return bad(Bad::max_seq_len, index, sequence.length, batch.longest);
      return bad(Bad::table_width, index, batch.stored(sequence), table.width,
                 table.pages_for(batch.stored(sequence)));
    case SequenceError::offsets:
    case SequenceError::none:
      break;
  }
  return {};
}

// Thread `first` of `step` looks at its share of a valid sequence's pages and new timestamps.
HF_HOST_DEVICE BadValue bad_entry(const Batch& batch, const Sequence& sequence,
                                  const TimeVector& timestamps, const TimeVector& query_timestamps,
                                  int first = 0, int step = 1) {
  const PageTable& table = batch.page_table;
  const int pages = table ? table.pages_for(batch.stored(sequence)) : 0;
  for (int number = first; number < pages; number += step) {
    const std::int64_t page = table.page(sequence.index, number);
    if (!table.is_in_pool(page)) return bad(Bad::page, sequence.index, page, table.pages, number);
  }
  const int keys = sequence.k_row_offset;
  const int queries = sequence.q_row_offset;
  const BadValue of_keys =
      bad_time(Bad::timestamps, timestamps, keys + (table ? sequence.first_query : 0) + first,
               keys + sequence.length, step);
  return of_keys
             ? of_keys
             : bad_time(Bad::query_timestamps, query_timestamps,
                        queries + sequence.first_query + first, queries + sequence.length, step);
}

}  // namespace hyperfuse::hstu
