// The timestamps that attention takes.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "core/check.hpp"
#include "core/layout.hpp"

namespace hyperfuse::hstu {

// A strided vector of int32, int64 or float64, read as int64; null if the call has none.
struct TimeVector {
  const void* data = nullptr;
  std::int64_t stride = 0;
  DType dtype = DType::int64;

  HF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  HF_HOST_DEVICE bool is_floating() const { return dtype == DType::float64; }

  template <class T>
  HF_HOST_DEVICE T stored(std::int64_t i) const {
    return static_cast<const T*>(data)[i * stride];
  }

  // False for NaN too.
  HF_HOST_DEVICE bool is_valid(std::int64_t i) const {
    return !is_floating() || std::fabs(stored<double>(i)) < 0x1p63;
  }

  // Rounded down. 0 if it is not valid, which padding need not be.
  HF_HOST_DEVICE std::int64_t operator[](std::int64_t i) const {
    if (dtype == DType::int64) return stored<std::int64_t>(i);
    if (dtype == DType::int32) return stored<std::int32_t>(i);
    return is_valid(i) ? static_cast<std::int64_t>(std::floor(stored<double>(i))) : 0;
  }
};

// Checks a vector of `count` values, which may be absent. `axes` is for the message.
inline TimeVector times_of(std::string_view argument, const std::optional<Input>& vector,
                           Device device, std::string_view axes, std::int64_t count) {
  if (!vector) return {};
  Check(argument, *vector, device)
      .dtype({DType::int32, DType::int64, DType::float64})
      .shape(axes, {count});
  return {vector->data, stride_of(*vector, 0), vector->dtype};
}

}  // namespace hyperfuse::hstu
