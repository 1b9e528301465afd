// A checked call of `lengths_to_offsets`.
#pragma once

#include "core/dispatch.hpp"
#include "core/offsets.hpp"

namespace hyperfuse::jagged {

enum class BadLength : std::uint8_t { out_of_range = 1, overflow };

[[noreturn]] void reject_length(const BadValue& found);

struct OffsetsParams {
  int sequences;
  Integers lengths;
  OutputPtr offsets;  // Of the lengths' type.

  // A bad length counts as 0, so that the other sequences keep theirs.
  HF_HOST_DEVICE std::int64_t length(int index, BadValue& found) const {
    const std::int64_t given = index < sequences ? lengths[index] : 0;
    if (given >= 0 && given <= kMaxCount) return given;
    if (!found) found = bad(BadLength::out_of_range, index, given);
    return 0;
  }

  // Returns the offset as its type holds it. One that overflows is the largest.
  HF_HOST_DEVICE std::int64_t narrowed(int index, std::int64_t offset, BadValue& found) const {
    if (lengths.is_int64 || offset <= INT32_MAX) return offset;
    if (!found) found = bad(BadLength::overflow, index - 1, offset);
    return INT32_MAX;
  }

  HF_HOST_DEVICE void write(int index, std::int64_t offset) const {
    if (lengths.is_int64) {
      offsets.as<std::int64_t>()[index] = offset;
    } else {
      offsets.as<std::int32_t>()[index] = static_cast<std::int32_t>(offset);
    }
  }
};

HF_DECLARE_BACKENDS(OffsetsParams)

}  // namespace hyperfuse::jagged
