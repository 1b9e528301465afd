// Argument checks. Every message reads "<argument>: expected <this>, got <that>".
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/pointer.hpp"

namespace hyperfuse {

std::string to_string(DType dtype);
std::string to_string(Device device);
std::string to_string(const Shape& sizes);

[[noreturn]] void reject(std::string_view argument, std::string_view expected,
                         std::string_view got);

void check_range(std::string_view argument, std::int64_t value, std::int64_t low,
                 std::int64_t high);
void check_at_least(std::string_view argument, std::int64_t value, int least);
void check_probability(std::string_view argument, double value);
void check_dtype(std::string_view argument, DType dtype, std::initializer_list<DType> allowed);

// Checks of settings, which return the value in the form that kernels take.
Scalar check_finite(std::string_view argument, double value);
Scalar check_epsilon(std::string_view argument, double value);
double check_positive(std::string_view argument, double value);
inline bool check_bool(std::string_view /*argument*/, bool value) { return value; }

template <int kLow, int kHigh>
int check_between(std::string_view argument, std::int64_t value) {
  check_range(argument, value, kLow, kHigh);
  return static_cast<int>(value);
}

// Whether HYPERFUSE_CHECK asks for the values in GPU tensors to be checked too.
bool checks_gpu_values();

// Checks one tensor; the calls chain.
class Check {
 public:
  // The view must describe memory on `device`, which is that of the operator's first input.
  Check(std::string_view argument, const Input& tensor, Device device);

  const Check& dtype(std::initializer_list<DType> allowed) const;
  // Any floating-point type that the device computes in.
  const Check& floating() const;
  // A floating-point type that converts to `wide` exactly.
  const Check& widens_to(DType wide) const;
  // `axes` names them for the message, as in "[..., n, d]".
  const Check& shape(std::string_view axes, const Shape& expected) const;
  const Check& shape_if(bool holds, std::string_view expected) const;

 private:
  std::string_view argument_;
  const Input* tensor_;
};

void check_output(std::string_view argument, const Output& tensor, Device device, DType dtype,
                  std::string_view axes, const Shape& sizes);

// For an output that may be some columns of a wider matrix.
OutputRows checked_output_rows(std::string_view argument, const Output& tensor, Device device,
                               DType dtype, std::string_view axes, const Shape& sizes);

}  // namespace hyperfuse
