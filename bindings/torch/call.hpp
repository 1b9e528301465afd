// What every operator's binding does: describe tensors to the core, and allocate for it.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <optional>
#include <string_view>

#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::binding {

using torch::stable::Tensor;

Input input(std::string_view argument, const Tensor& tensor);

// A new tensor, which `view` then describes.
Tensor allocate(Output& view, Device device, DType dtype, Shape sizes);

// PyTorch's current stream, and a workspace from its allocator. Freeing that while kernels are
// still queued is safe: the allocator reuses memory only in stream order.
class CallContext {
 public:
  CallContext(Device device, std::size_t workspace_bytes);

  const Context& get() const { return context_; }

 private:
  std::optional<Tensor> workspace_;
  Context context_;
};

}  // namespace hyperfuse::binding
