// Checked calls of `concat` and `split`.
//
// The rows before a part's first offset count as a sequence -1, and those after its last as a
// sequence B. So each row of a part is exactly one row of the whole.
#pragma once

#include "hyperfuse/jagged.hpp"
#include "jagged/common/params.hpp"

namespace hyperfuse::jagged {

struct Part {
  Integers offsets = {};  // If null, every sequence has `length` rows.
  std::int64_t length = 0;
  std::int64_t rows = 0;
  std::byte* data = nullptr;
  std::int64_t stride = 0;  // In bytes.
};

// The whole is a part too, without offsets.
struct PartsParams : CopyRows {
  int count = 0;
  Part parts[kMaxParts];
  Part whole;

  HF_HOST_DEVICE std::int64_t result_rows() const { return whole.rows; }

  // Where that sequence starts, for an index from -1 to B + 1. It never leaves the part.
  HF_HOST_DEVICE std::int64_t start(const Part& part, int index) const {
    if (index < 0) return 0;
    if (index > sequences) return part.rows;
    const std::int64_t offset = part.offsets ? part.offsets[index] : index * part.length;
    if (offset < 0) return 0;
    return offset < part.rows ? offset : part.rows;
  }

  // The same in the parts from `first` up to `end`, together.
  HF_HOST_DEVICE std::int64_t start(int first, int end, int index) const {
    std::int64_t sum = 0;
    HF_NO_UNROLL
    for (int i = first; i < end; ++i) sum += start(parts[i], index);
    return sum;
  }

  // The last sequence that starts at or before `row` of those parts together.
  HF_HOST_DEVICE int sequence_at(int first, int end, std::int64_t row) const {
    int index = -1;
    HF_NO_UNROLL
    for (int after = sequences + 1; after - index > 1;) {
      const int middle = index + (after - index) / 2;
      (start(first, end, middle) <= row ? index : after) = middle;
    }
    return index;
  }

  // A bad value's kind is its part's number plus 1.
  HF_HOST_DEVICE BadValue check_offsets(int index) const {
    HF_NO_UNROLL
    for (int i = 0; i < count && index < sequences; ++i) {
      if (!parts[i].offsets) continue;
      if (const BadValue found = bad_offsets(i + 1, parts[i].offsets, index, parts[i].rows))
        return found;
    }
    return {};
  }
};

struct ConcatParams : PartsParams {
  OutputPtr offsets = {};
  bool has_wide_offsets = false;

  HF_HOST_DEVICE BadValue visit_offset(int index) const {
    const std::int64_t offset = start(0, count, index);
    if (has_wide_offsets) {
      offsets.as<std::int64_t>()[index] = offset;
    } else {
      offsets.as<std::int32_t>()[index] = static_cast<std::int32_t>(offset);
    }
    return check_offsets(index);
  }

  HF_HOST_DEVICE RowCopy copy_of(std::int64_t row) const {
    std::byte* const target = whole.data + row * row_bytes;
    const int index = sequence_at(0, count, row);
    std::int64_t position = row - start(0, count, index);
    HF_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const std::int64_t begin = start(parts[i], index);
      const std::int64_t length = start(parts[i], index + 1) - begin;
      if (position < length) return {parts[i].data + (begin + position) * parts[i].stride, target};
      position -= length;
    }
    return {nullptr, target};
  }
};

// Its result's rows are those of the parts in turn.
struct SplitParams : PartsParams {
  HF_HOST_DEVICE BadValue visit_offset(int index) const { return check_offsets(index); }

  HF_HOST_DEVICE RowCopy copy_of(std::int64_t row) const {
    int i = 0;
    HF_NO_UNROLL
    while (row >= parts[i].rows) row -= parts[i++].rows;
    const int index = sequence_at(i, i + 1, row);
    const std::int64_t source = start(0, i, index + 1) + row + start(i + 1, count, index);
    return {whole.data + source * whole.stride, parts[i].data + row * row_bytes};
  }
};

HF_DECLARE_BACKENDS(ConcatParams)
HF_DECLARE_BACKENDS(SplitParams)

}  // namespace hyperfuse::jagged
