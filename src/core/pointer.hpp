// Type-erased pointers and scalars. A kernel casts them after dispatching on the DType.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

// An array to read; null if the call has none.
struct InputPtr {
  const void* address = nullptr;

  template <class T>
  HF_HOST_DEVICE const T* as() const {
    return static_cast<const T*>(address);
  }

  HF_HOST_DEVICE explicit operator bool() const { return address != nullptr; }
};

// An array to write; null if the call has none.
struct OutputPtr {
  void* address = nullptr;

  template <class T>
  HF_HOST_DEVICE T* as() const {
    return static_cast<T*>(address);
  }

  HF_HOST_DEVICE explicit operator bool() const { return address != nullptr; }
  HF_HOST_DEVICE InputPtr in() const { return {address}; }
};

// A matrix whose rows are each contiguous; null if the call has none. The stride is in elements.
template <class Ptr>
struct StridedRows {
  Ptr first = {};
  std::int64_t stride = 0;

  template <class T>
  HF_HOST_DEVICE auto* at(std::int64_t row) const {
    return first.template as<T>() + row * stride;
  }

  HF_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(first); }

  // Whether every row starts on a multiple of `bytes`.
  HF_HOST_DEVICE bool is_aligned_to(unsigned bytes, int element_bytes) const {
    return (reinterpret_cast<std::uintptr_t>(first.address) | stride * element_bytes) % bytes == 0;
  }
};

using InputRows = StridedRows<InputPtr>;
using OutputRows = StridedRows<OutputPtr>;

// A contiguous tensor of any type. `rows` is the size of its first axis.
struct Memory {
  void* data;
  std::int64_t bytes, rows;
  Device device;
};

// A setting in both precisions, so that no kernel has to convert a double.
class Scalar {
 public:
  Scalar() = default;
  explicit Scalar(double value) : wide_(value), narrow_(static_cast<float>(value)) {}

  template <class Real>
  HF_HOST_DEVICE Real as() const {
    if constexpr (std::is_same_v<Real, double>) {
      return wide_;
    } else {
      return narrow_;
    }
  }

 private:
  double wide_ = 0;
  float narrow_ = 0;
};

}  // namespace hyperfuse
