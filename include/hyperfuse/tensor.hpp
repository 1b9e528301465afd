#pragma once

#include <cstdint>
#include <vector>

namespace hyperfuse {

enum class DType : std::uint8_t {
  bfloat16,
  float16,
  float32,
  float64,
  int32,
  int64,
  boolean,
  float8_e4m3fn
};

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;  // The CUDA device's ordinal; 0 for the CPU.

  friend bool operator==(const Device&, const Device&) = default;
};

using Shape = std::vector<std::int64_t>;

// A view of memory that the caller owns.
template <class Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::float32;
  Shape sizes = {};
  Device device = {};
  Shape strides = {};  // In elements. Empty means contiguous, row-major.
};

// An input may have any strides and any alignment that suits its type.
using Input = BasicTensor<const void>;

// An output is contiguous, overlaps no input, and on a GPU starts on a 16-byte boundary. One that
// is marked "any row stride" may be some columns of a wider matrix, at any alignment.
using Output = BasicTensor<void>;

}  // namespace hyperfuse
