// Type-erased pointers and scalars. A kernel casts them after dispatching on the DType.
#pragma once

#include <type_traits>

#include "core/portable.hpp"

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
