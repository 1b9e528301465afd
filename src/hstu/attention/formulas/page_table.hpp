// Which pages hold each sequence's cached items.
#pragma once

#include <cstdint>

#include "core/offsets.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMinPageSize = 16;
inline constexpr int kMaxPageSize = 256;

struct PageTable {
  int log2_page_size = 0;  // 0 if the call has no pages.
  int pages = 0;           // In the pool.
  // A row of `width` page numbers for each sequence; or with `offsets`, that many in all.
  Integers entries = {};
  std::int64_t sequence_stride = 0;
  std::int64_t width = 0;
  Integers cached_lengths = {};
  // In its place, if the pages hold every item but the targets.
  Integers offsets = {}, last_page_lengths = {};
  Integers num_targets = {};
  bool append = false;

  HF_HOST_DEVICE explicit operator bool() const { return log2_page_size > 0; }

  HF_HOST_DEVICE int page_size() const { return 1 << log2_page_size; }
  HF_HOST_DEVICE int row_in_page(int position) const { return position & (page_size() - 1); }
  HF_HOST_DEVICE int pages_for(int items) const {
    return (items + page_size() - 1) >> log2_page_size;
  }

  HF_HOST_DEVICE std::int64_t targets(int index) const {
    return num_targets ? num_targets[index] : 0;
  }

  // The items that the pages hold before the call. It is negative for bad values.
  HF_HOST_DEVICE std::int64_t read_cached(int index) const {
    if (!offsets) return cached_lengths[index];
    const std::int64_t begin = offsets[index];
    const std::int64_t end = offsets[index + 1];
    const std::int64_t last = last_page_lengths[index];
    if (!are_valid_offsets(begin, end, width) || last < 0 || last > page_size()) return -1;
    return begin == end ? 0 : (end - begin - 1) * page_size() + last;
  }

  // The offset in `entries` of a sequence's first page number.
  HF_HOST_DEVICE std::int64_t first_entry(int index) const {
    return offsets ? offsets[index] * entries.stride : index * sequence_stride;
  }

  HF_HOST_DEVICE std::int64_t page(int index, int number) const {
    return entries.at_offset(first_entry(index) + number * entries.stride);
  }

  HF_HOST_DEVICE bool is_in_pool(std::int64_t page) const { return page >= 0 && page < pages; }
};

}  // namespace hyperfuse::hstu
