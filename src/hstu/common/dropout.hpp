#pragma once

#include <cmath>
#include <optional>

#include "core/check.hpp"
#include "math/dropout.hpp"

namespace hyperfuse::hstu {

// Checks an operator's `dropout` and `seed`.
inline Dropout dropout_of(double dropout, const std::optional<Input>& seed, Device device) {
  check_probability("dropout", dropout);
  if (seed) Check("seed", *seed, device).dtype({DType::int64}).shape("[1]", {1});
  if (dropout == 0) return {};
  if (!seed) reject("seed", "a tensor, since there is dropout", "none");
  const auto threshold = static_cast<std::uint32_t>(std::lround(dropout * Dropout::kLevels));
  const double kept = 1 - static_cast<double>(threshold) / Dropout::kLevels;
  return {static_cast<const std::int64_t*>(seed->data), threshold, Scalar(kept > 0 ? 1 / kept : 0)};
}

}  // namespace hyperfuse::hstu
