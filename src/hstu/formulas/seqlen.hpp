// Where each sequence's rows are.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse::hstu {

// A strided vector of int32 or int64; null if the call has none.
struct Integers {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool is_int64 = false;

  HF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HF_HOST_DEVICE std::int64_t operator[](std::int64_t i) const {
    return is_int64 ? static_cast<const std::int64_t*>(data)[i * stride]
                    : static_cast<const std::int32_t*>(data)[i * stride];
  }
};

struct Sequence {
  int index;
  int length;
  int targets;
  int first_query;  // The first position that has a row of q.
  // Position plus offset is the row of k or of q.
  int k_row_offset, q_row_offset;
};

// What can be wrong with a sequence's values. Only bad offsets leave its rows unknown.
enum class SequenceError : std::uint8_t { none, offsets, length, queries, targets, too_long };

HF_HOST_DEVICE bool are_valid_offsets(std::int64_t begin, std::int64_t end, std::int64_t rows) {
  return begin >= 0 && begin <= end && end <= rows;
}

struct Batch {
  int sequences, key_rows, query_rows;
  std::int64_t longest;  // The longest sequence that `bias` and `mask` cover.
  Integers seq_offsets, q_offsets, seq_lengths, num_targets;

  HF_HOST_DEVICE const Integers& query_offsets() const {
    return q_offsets ? q_offsets : seq_offsets;
  }

  // `sequence` is valid only if the result is SequenceError::none.
  HF_HOST_DEVICE SequenceError read(int index, Sequence& sequence) const {
    const std::int64_t begin = seq_offsets[index];
    const std::int64_t end = seq_offsets[index + 1];
    const std::int64_t query_begin = query_offsets()[index];
    const std::int64_t query_end = query_offsets()[index + 1];
    const std::int64_t used = seq_lengths ? seq_lengths[index] : 0;
    const std::int64_t targets = num_targets ? num_targets[index] : 0;
    if (!are_valid_offsets(begin, end, key_rows) ||
        !are_valid_offsets(query_begin, query_end, query_rows)) {
      return SequenceError::offsets;
    }
    if (used < 0 || used > end - begin) return SequenceError::length;
    const std::int64_t length = seq_lengths ? used : end - begin;
    const std::int64_t first_query = q_offsets ? length - (query_end - query_begin) : 0;
    sequence = {.index = index,
                .length = static_cast<int>(length),
                .targets = static_cast<int>(targets),
                .first_query = static_cast<int>(first_query),
                .k_row_offset = static_cast<int>(begin),
                .q_row_offset = static_cast<int>(query_begin - first_query)};
    if (first_query < 0) return SequenceError::queries;
    if (targets < 0 || targets > length) return SequenceError::targets;
    return length > longest ? SequenceError::too_long : SequenceError::none;
  }
};

}  // namespace hyperfuse::hstu
