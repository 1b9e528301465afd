// Where each sequence's rows are.
#pragma once

#include <cstdint>

#include "hstu/attention/formulas/page_table.hpp"

namespace hyperfuse::hstu {

struct Sequence {
  int index;
  int length;
  int targets;
  int first_query;  // The first position that has a row of q. It is negative if q has more rows.
  // Position plus offset is the row of k or of q.
  int k_row_offset, q_row_offset;
  int context = 0;
};

// What can be wrong with a sequence's values. Only bad offsets leave its rows unknown.
enum class SequenceError : std::uint8_t {
  none,
  offsets,
  length,
  query_length,
  queries,
  targets,
  context,
  too_long
};

struct Batch {
  int sequences, key_rows, query_rows;
  std::int64_t longest;  // The longest sequence that `bias` and `mask` cover.
  Integers seq_offsets, q_offsets, seq_lengths, num_targets;
  Integers q_lengths = {}, num_contexts = {};
  int context = 0;  // Without `num_contexts`.
  // With pages, `seq_offsets` delimit only the new rows, which q and k share.
  PageTable page_table = {};
  // Whether a query needs a key at its position, for a row of `bias` or `mask`, or for its time.
  bool needs_own_key = false;

  HF_HOST_DEVICE const Integers& query_offsets() const {
    return q_offsets ? q_offsets : seq_offsets;
  }

  // `sequence` is valid only if the result is SequenceError::none.
  HF_HOST_DEVICE SequenceError read(int index, Sequence& sequence) const {
    return page_table ? read_as<true>(index, sequence) : read_as<false>(index, sequence);
  }

  // For a kernel that runs this code once, and so waits for every instruction's fetch.
  template <bool kIsPaged>
  HF_HOST_DEVICE SequenceError read_as(int index, Sequence& sequence) const {
    const std::int64_t contexts = num_contexts ? num_contexts[index] : context;
    sequence.index = index;
    sequence.context = clamp_position(contexts);
    const SequenceError error = kIsPaged ? read_paged(sequence) : read_rows(sequence);
    return error == SequenceError::none && contexts < 0 ? SequenceError::context : error;
  }

  // The keys before this position are read from pages.
  HF_HOST_DEVICE int cached(const Sequence& sequence) const {
    if (!page_table) return 0;
    return page_table.offsets ? sequence.length - sequence.targets : sequence.first_query;
  }

  // The items before this position are in pages after the call.
  HF_HOST_DEVICE int stored(const Sequence& sequence) const {
    if (!page_table.append) return cached(sequence);
    return larger(sequence.length - static_cast<int>(page_table.targets(sequence.index)),
                  sequence.first_query);
  }

 private:
  HF_HOST_DEVICE SequenceError read_rows(Sequence& sequence) const {
    const int index = sequence.index;
    const std::int64_t begin = seq_offsets[index];
    const std::int64_t end = seq_offsets[index + 1];
    const std::int64_t query_begin = query_offsets()[index];
    const std::int64_t query_end = query_offsets()[index + 1];
    const std::int64_t used = seq_lengths ? seq_lengths[index] : 0;
    const std::int64_t used_queries = q_lengths ? q_lengths[index] : 0;
    const std::int64_t targets = num_targets ? num_targets[index] : 0;
    if (!are_valid_offsets(begin, end, key_rows) ||
        !are_valid_offsets(query_begin, query_end, query_rows)) {
      return SequenceError::offsets;
    }
    if (used < 0 || used > end - begin) return SequenceError::length;
    if (used_queries < 0 || used_queries > query_end - query_begin)
      return SequenceError::query_length;
    const std::int64_t length = seq_lengths ? used : end - begin;
    const std::int64_t queries = q_lengths ? used_queries : query_end - query_begin;
    sequence.length = static_cast<int>(length);
    sequence.targets = static_cast<int>(targets);
    sequence.first_query = q_offsets ? static_cast<int>(length - queries) : 0;
    sequence.k_row_offset = static_cast<int>(begin);
    sequence.q_row_offset = static_cast<int>(query_begin - sequence.first_query);
    if (sequence.first_query < 0 && needs_own_key) return SequenceError::queries;
    if (targets < 0 || targets > length) return SequenceError::targets;
    return length > longest ? SequenceError::too_long : SequenceError::none;
  }

  HF_HOST_DEVICE SequenceError read_paged(Sequence& sequence) const {
    const int index = sequence.index;
    const std::int64_t begin = seq_offsets[index];
    const std::int64_t end = seq_offsets[index + 1];
    const std::int64_t in_pages = page_table.read_cached(index);
    const std::int64_t targets = page_table.targets(index);
    if (!are_valid_offsets(begin, end, query_rows)) return SequenceError::offsets;
    const std::int64_t queries = end - begin;
    if (in_pages < 0 || in_pages > kMaxCount - queries) return SequenceError::length;
    // The items that can be targets, since those have no other place than k and v.
    sequence.length = static_cast<int>(page_table.offsets ? queries : in_pages + queries);
    if (targets < 0 || targets > sequence.length) return SequenceError::targets;
    if (page_table.offsets) sequence.length = static_cast<int>(in_pages + targets);
    sequence.targets = num_targets ? static_cast<int>(targets) : 0;
    sequence.first_query = sequence.length - static_cast<int>(queries);
    sequence.k_row_offset = sequence.q_row_offset = static_cast<int>(begin - sequence.first_query);
    const bool fits = page_table.pages_for(stored(sequence)) <= page_table.width;
    return fits ? SequenceError::none : SequenceError::too_long;
  }
};

}  // namespace hyperfuse::hstu
