#include "core/check.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <sstream>
#include <stdexcept>

#include "core/dtype.hpp"
#include "core/layout.hpp"

namespace hyperfuse {
namespace {

std::string describe(double value) { return (std::ostringstream{} << value).str(); }

std::string describe(const void* address) {
  return (std::ostringstream{} << "address " << address).str();
}

template <class Void>
void check_view(std::string_view argument, const BasicTensor<Void>& tensor, Device device) {
  if (tensor.device != device) {
    reject(argument, "a tensor on " + to_string(device), "one on " + to_string(tensor.device));
  }
  if (std::ranges::any_of(tensor.sizes, [](std::int64_t size) { return size < 0; })) {
    reject(argument, "sizes of at least 0", to_string(tensor.sizes));
  }
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.sizes.size()) {
    reject(argument, "a stride for each of the sizes " + to_string(tensor.sizes),
           "strides " + to_string(tensor.strides));
  }
  if (tensor.data == nullptr && element_count(tensor.sizes) > 0) {
    reject(argument, "data for shape " + to_string(tensor.sizes), "a null pointer");
  }
}

void check_shape(std::string_view argument, const Shape& sizes, std::string_view axes,
                 const Shape& expected) {
  if (sizes == expected) return;
  reject(argument, "shape " + std::string(axes) + " = " + to_string(expected), to_string(sizes));
}

}  // namespace

std::string to_string(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return "bfloat16";
    case DType::float16:
      return "float16";
    case DType::float32:
      return "float32";
    case DType::float64:
      return "float64";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
    case DType::boolean:
      return "bool";
    case DType::float8_e4m3fn:
      return "float8_e4m3fn";
  }
  return "number " + std::to_string(static_cast<int>(dtype));
}

void unexpected_dtype(DType dtype) {
  throw std::logic_error("hyperfuse has no kernel for dtype " + to_string(dtype));
}

std::string to_string(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string to_string(const Shape& sizes) {
  std::string text;
  for (const std::int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void reject(std::string_view argument, std::string_view expected, std::string_view got) {
  throw std::invalid_argument(
      (std::ostringstream{} << argument << ": expected " << expected << ", got " << got).str());
}

void check_range(std::string_view argument, std::int64_t value, std::int64_t low,
                 std::int64_t high) {
  if (value >= low && value <= high) return;
  reject(argument, std::to_string(low) + " to " + std::to_string(high), std::to_string(value));
}

void check_at_least(std::string_view argument, std::int64_t value, int least) {
  if (value < least) reject(argument, "at least " + std::to_string(least), std::to_string(value));
}

void check_dtype(std::string_view argument, DType dtype, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, dtype) != allowed.end()) return;
  std::string expected = "dtype ";
  for (const DType& option : allowed) {
    if (&option != allowed.begin()) expected += &option + 1 == allowed.end() ? " or " : ", ";
    expected += to_string(option);
  }
  reject(argument, expected, to_string(dtype));
}

Scalar check_finite(std::string_view argument, double value) {
  if (std::fabs(value) <= std::numeric_limits<float>::max()) return Scalar(value);
  reject(argument, "a number that is finite in float32", describe(value));
}

Scalar check_epsilon(std::string_view argument, double value) {
  const Scalar finite = check_finite(argument, value);
  if (value < 0) reject(argument, "at least 0", describe(value));
  return finite;
}

double check_positive(std::string_view argument, double value) {
  check_finite(argument, value);
  if (value >= std::numeric_limits<float>::min()) return value;
  reject(argument, "a number that is positive in float32", describe(value));
}

void check_probability(std::string_view argument, double value) {
  if (std::isnan(value) || value < 0 || value > 1) reject(argument, "0 to 1", describe(value));
}

bool checks_gpu_values() {
  const char* setting = std::getenv("HYPERFUSE_CHECK");
  const std::string_view value = setting == nullptr ? "" : setting;
  if (!value.empty() && value != "0" && value != "1") reject("HYPERFUSE_CHECK", "0 or 1", value);
  return value == "1";
}

Check::Check(std::string_view argument, const Input& tensor, Device device)
    : argument_(argument), tensor_(&tensor) {
  check_view(argument, tensor, device);
}

const Check& Check::dtype(std::initializer_list<DType> allowed) const {
  check_dtype(argument_, tensor_->dtype, allowed);
  return *this;
}

const Check& Check::floating() const {
  return widens_to(tensor_->device.kind == DeviceKind::cpu ? DType::float64 : DType::float32);
}

const Check& Check::widens_to(DType wide) const {
  using enum DType;
  return wide == float64 ? dtype({bfloat16, float16, float32, float64})
                         : dtype({bfloat16, float16, float32});
}

const Check& Check::shape(std::string_view axes, const Shape& expected) const {
  check_shape(argument_, tensor_->sizes, axes, expected);
  return *this;
}

const Check& Check::shape_if(bool holds, std::string_view expected) const {
  if (!holds) reject(argument_, "shape " + std::string(expected), to_string(tensor_->sizes));
  return *this;
}

void check_output(std::string_view argument, const Output& tensor, Device device, DType dtype,
                  std::string_view axes, const Shape& sizes) {
  check_view(argument, tensor, device);
  check_dtype(argument, tensor.dtype, {dtype});
  check_shape(argument, tensor.sizes, axes, sizes);
  if (!is_contiguous(tensor)) {
    reject(argument, "a contiguous output", "strides " + to_string(tensor.strides));
  }
  if (device.kind == DeviceKind::cuda && !is_aligned(tensor.data)) {
    reject(argument, "a 16-byte aligned output", describe(tensor.data));
  }
}

OutputRows checked_output_rows(std::string_view argument, const Output& tensor, Device device,
                               DType dtype, std::string_view axes, const Shape& sizes) {
  check_view(argument, tensor, device);
  check_dtype(argument, tensor.dtype, {dtype});
  check_shape(argument, tensor.sizes, axes, sizes);
  if (!is_contiguous(tensor, 1) || row_stride(tensor) < row_size(sizes)) {
    reject(argument, "an output with contiguous rows that do not overlap",
           "strides " + to_string(tensor.strides));
  }
  return {{tensor.data}, row_stride(tensor)};
}

}  // namespace hyperfuse
