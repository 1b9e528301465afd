// Offsets and counts, as the caller stores them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/error_slot.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

// The limit on rows times heads, on sequences times heads, and on a sequence's length: kernels
// index work in 32 bits.
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 30U;

// A strided vector of int32 or int64; null if the call has none.
struct Integers {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool is_int64 = false;

  HF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HF_HOST_DEVICE int bytes() const { return is_int64 ? 8 : 4; }

  HF_HOST_DEVICE std::int64_t operator[](std::int64_t i) const { return at_offset(i * stride); }

  // For a tensor with more axes than one.
  HF_HOST_DEVICE std::int64_t at_offset(std::int64_t offset) const {
    return is_int64 ? static_cast<const std::int64_t*>(data)[offset]
                    : static_cast<const std::int32_t*>(data)[offset];
  }
};

HF_HOST_DEVICE bool are_valid_offsets(std::int64_t begin, std::int64_t end, std::int64_t rows) {
  return begin >= 0 && begin <= end && end <= rows;
}

// Checks the two offsets of one sequence. `kind` is the caller's number for a failure.
template <class Kind>
HF_HOST_DEVICE BadValue bad_offsets(Kind kind, const Integers& offsets, int index,
                                    std::int64_t rows) {
  const std::int64_t begin = offsets[index];
  const std::int64_t end = offsets[index + 1];
  if (are_valid_offsets(begin, end, rows)) return {};
  if (begin < 0 || begin > rows) return bad(kind, index, begin, rows, begin);
  return bad(kind, index + 1, end, rows, begin);
}

// Throws the message for what `bad_offsets` found. The offsets count the rows of `tensor`.
[[noreturn]] void reject_offsets(std::string_view argument, std::string_view tensor,
                                 const BadValue& found);

// Checks a vector of `count` values, which may be absent. `axes` is for the message.
Integers integers_of(std::string_view argument, const std::optional<Input>& vector, Device device,
                     std::string_view axes, std::int64_t count);

// Checks the shape [B + 1], and returns B.
int count_sequences(std::string_view argument, const Input& offsets, Device device);

// Returns the last sequence that starts at or before `row`, or else 0.
HF_HOST_DEVICE int sequence_of(const Integers& offsets, int sequences, std::int64_t row) {
  int index = 0;
  HF_NO_UNROLL
  for (int end = sequences; end - index > 1;) {
    const int middle = index + (end - index) / 2;
    (offsets[middle] <= row ? index : end) = middle;
  }
  return index;
}

// No sequence has a position outside these bounds.
HF_HOST_DEVICE int clamp_position(std::int64_t position) {
  if (position < 0) return 0;
  return static_cast<int>(position < kMaxCount ? position : kMaxCount);
}

}  // namespace hyperfuse
