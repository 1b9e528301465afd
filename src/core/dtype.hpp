// The element types on the host.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

class BFloat16 {
 public:
  BFloat16() = default;

  explicit BFloat16(double value) {
    const auto wide = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    const std::uint32_t nearest_even = wide + 0x7FFFU + ((wide >> 16U) & 1U);
    bits_ = std::isnan(value) ? 0x7FC0U : nearest_even >> 16U;
  }

  explicit operator double() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16U); }

 private:
  std::uint16_t bits_;
};

class Float16 {
 public:
  Float16() = default;

  explicit Float16(double value) {
    const double size = std::fabs(value);
    unsigned magnitude = std::isnan(value) ? 0x7E00U : kInfinity;
    if (size < 65520.0) {
      // Counts units in the last place. A carry out of the fraction lands in the exponent.
      const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
      magnitude = (exponent + 14) * 1024 + std::lrint(std::ldexp(size, 10 - exponent));
    }
    bits_ = magnitude | (std::signbit(value) ? kSign : 0U);
  }

  explicit operator double() const {
    const std::uint32_t magnitude = bits_ & (kSign - 1U);
    const std::uint32_t rebias = magnitude >= kInfinity ? 255U - 31U : 127U - 15U;
    const double size = magnitude < 1024U
                            ? magnitude * 0x1p-24
                            : std::bit_cast<float>((magnitude << 13U) + (rebias << 23U));
    return (bits_ & kSign) != 0 ? -size : size;
  }

 private:
  static constexpr unsigned kSign = 0x8000U;
  static constexpr unsigned kInfinity = 0x7C00U;

  std::uint16_t bits_;
};

// float8_e4m3fn. It has no infinity, so rounding saturates at 448.
class Float8 {
 public:
  Float8() = default;

  explicit Float8(double value) {
    const double size = std::fmin(std::fabs(value), 448.0);
    const int exponent = size < 0x1p-6 ? -6 : std::ilogb(size);
    const unsigned magnitude = (exponent + 6) * 8 + std::lrint(std::ldexp(size, 3 - exponent));
    bits_ = std::isnan(value) ? kNan : magnitude | (std::signbit(value) ? kSign : 0U);
  }

  explicit operator double() const {
    const std::uint32_t magnitude = bits_ & kNan;
    if (magnitude == kNan) return std::numeric_limits<double>::quiet_NaN();
    const double size = magnitude < 8U
                            ? magnitude * 0x1p-9
                            : std::bit_cast<float>((magnitude << 20U) + ((127U - 7U) << 23U));
    return (bits_ & kSign) != 0 ? -size : size;
  }

 private:
  static constexpr unsigned kSign = 0x80U;
  static constexpr unsigned kNan = 0x7FU;

  std::uint8_t bits_;
};

// Type switches name every DType and have no default, so that a new one fails to compile until each
// of them handles it. This ends a switch whose other types the checks have already refused.
[[noreturn]] void unexpected_dtype(DType dtype);

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::float8_e4m3fn:
      return 1;
    case DType::bfloat16:
    case DType::float16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float64:
    case DType::int64:
      return 8;
  }
  unexpected_dtype(dtype);
}

// Calls body<T>() with the host type of a floating-point `dtype`.
template <class Body>
void with_host_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::bfloat16:
      return body.template operator()<BFloat16>();
    case DType::float16:
      return body.template operator()<Float16>();
    case DType::float32:
      return body.template operator()<float>();
    case DType::float64:
      return body.template operator()<double>();
    case DType::int32:
    case DType::int64:
    case DType::boolean:
    case DType::float8_e4m3fn:
      break;
  }
  unexpected_dtype(dtype);
}

// Calls body<Bits>() with the unsigned type of 1, 2, 4 or 8 bytes, for copying values of any type.
template <class Body>
void with_bits_type(int bytes, Body body) {
  if (bytes == 1) return body.template operator()<std::uint8_t>();
  if (bytes == 2) return body.template operator()<std::uint16_t>();
  if (bytes == 4) return body.template operator()<std::uint32_t>();
  body.template operator()<std::uint64_t>();
}

inline void round_into(void* target, DType dtype, const double* values, std::int64_t count) {
  with_host_type(dtype, [&]<class T>() {
    for (std::int64_t i = 0; i < count; ++i) static_cast<T*>(target)[i] = static_cast<T>(values[i]);
  });
}

}  // namespace hyperfuse
