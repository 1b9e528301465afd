// The kinds of result that several operators have.
#pragma once

#include <optional>
#include <string_view>

#include "core/call.hpp"
#include "core/check.hpp"
#include "core/layout.hpp"

namespace hyperfuse {

inline constexpr std::string_view kLikeInput = "of its input";

inline OutputRows contiguous_output(std::string_view argument, const Output& given, DType dtype,
                                    std::string_view axes, const Shape& sizes, Call& call) {
  return {call.output(argument, given, dtype, axes, sizes), row_size(sizes)};
}

// The gradient of an optional input; null if it is not wanted. With `is_zero` no kernel will write
// it, so its zeros are queued.
inline OutputPtr optional_gradient(std::string_view argument, const std::optional<Output>& member,
                                   const std::optional<Input>& of, bool is_zero, Call& call) {
  if (!member) return {};
  if (!of) reject(argument, "none, since the forward has no such input", "a tensor");
  const OutputPtr result = call.output(argument, *member, of->dtype, kLikeInput, of->sizes);
  if (is_zero) call.enqueue_zeros(result, element_count(of->sizes), of->dtype);
  return result;
}

}  // namespace hyperfuse
