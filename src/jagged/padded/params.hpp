// A checked call of `to_padded` or `from_padded`. Either gives each row of its result a row of its
// source, or else the fill.
#pragma once

#include "jagged/common/params.hpp"

namespace hyperfuse::jagged {

// Strides are in bytes.
struct PaddedParams : CopyRows {
  bool pads = false;  // Otherwise the source is the padded one.
  std::int64_t max_len = 0, total = 0;
  Integers offsets = {};
  const std::byte* source = nullptr;
  std::int64_t sequence_stride = 0, row_stride = 0;  // Of the source.
  std::byte* result = nullptr;                       // Contiguous.

  HF_HOST_DEVICE std::int64_t result_rows() const { return pads ? sequences * max_len : total; }

  HF_HOST_DEVICE BadValue visit_offset(int index) const {
    return index < sequences ? bad_offsets(1, offsets, index, total) : BadValue{};
  }

  HF_HOST_DEVICE RowCopy copy_of(std::int64_t row) const {
    return {source_of(row), result + row * row_bytes};
  }

 private:
  HF_HOST_DEVICE const std::byte* source_of(std::int64_t row) const {
    if (sequences == 0) return nullptr;
    const int index = pads ? static_cast<int>(row / max_len) : sequence_of(offsets, sequences, row);
    const std::int64_t begin = offsets[index];
    const std::int64_t end = offsets[index + 1];
    if (!are_valid_offsets(begin, end, total)) return nullptr;
    const std::int64_t position = row - (pads ? index * max_len : begin);
    if (position < 0 || position >= end - begin || position >= max_len) return nullptr;
    return source + (pads ? (begin + position) * row_stride
                          : index * sequence_stride + position * row_stride);
  }
};

HF_DECLARE_BACKENDS(PaddedParams)

}  // namespace hyperfuse::jagged
