// A checked call of `to_padded` or `from_padded`. Either gives each row of its result a row of its
// source, or else the fill.
#pragma once

#include "core/dispatch.hpp"
#include "core/offsets.hpp"

namespace hyperfuse::jagged {

[[noreturn]] void reject_padded_offsets(const BadValue& found);

// Sizes and strides are in bytes.
struct PaddedParams {
  static constexpr std::int64_t kNoSource = -1;

  bool pads;  // Otherwise the source is the padded one.
  int sequences;
  std::int64_t max_len, total;
  Integers offsets;
  std::int64_t row_bytes;
  const std::byte* source;
  std::int64_t sequence_stride, row_stride;  // Of the source.
  const std::byte* fill;                     // Null for zeros. A row repeats it.
  std::int64_t fill_bytes;
  std::byte* result;  // Contiguous.

  HF_HOST_DEVICE std::int64_t result_rows() const { return pads ? sequences * max_len : total; }

  HF_HOST_DEVICE BadValue bad_sequence(int index) const {
    return bad_offsets(1, offsets, index, total);
  }

  // Returns the source's offset for this row of the result. Any offsets are safe.
  HF_HOST_DEVICE std::int64_t source_of(std::int64_t row) const {
    if (sequences == 0) return kNoSource;
    const int index = pads ? static_cast<int>(row / max_len) : sequence_of(offsets, sequences, row);
    const std::int64_t begin = offsets[index];
    const std::int64_t end = offsets[index + 1];
    if (!are_valid_offsets(begin, end, total)) return kNoSource;
    const std::int64_t position = row - (pads ? index * max_len : begin);
    if (position < 0 || position >= end - begin || position >= max_len) return kNoSource;
    return pads ? (begin + position) * row_stride : index * sequence_stride + position * row_stride;
  }
};

HF_DECLARE_BACKENDS(PaddedParams)

}  // namespace hyperfuse::jagged
