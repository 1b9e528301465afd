#pragma once

#include <memory>
#include <optional>

#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

// What a whole layer needs from its caller: memory that it can free as it goes, and a GEMM.
class Framework {
 public:
  struct Allocation {
    void* data = nullptr;
    // Its last copy frees the memory, possibly while kernels on the context's stream still use it.
    std::shared_ptr<void> owner = {};
  };

  virtual ~Framework() = default;

  // Returns an uninitialised, contiguous tensor that starts on a 16-byte boundary.
  virtual Allocation allocate(Device device, DType dtype, const Shape& sizes) = 0;

  // Queues out = x weight^T + bias on the context's stream. All four have one type, and explicit
  // strides. `out` is contiguous.
  virtual void linear(const Input& x, const Input& weight, const std::optional<Input>& bias,
                      const Output& out) = 0;
};

}  // namespace hyperfuse
