// PyTorch's tensors, allocator, GEMM and stream, as the core takes them.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/pointer.hpp"
#include "hyperfuse/framework.hpp"

namespace hyperfuse::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

Input input(std::string_view argument, const Tensor& tensor);

// Leaves out those on other kinds of device, such as offloaded weights. It replaces one that is not
// contiguous by a copy.
std::vector<Memory> memories(std::string_view argument, std::vector<Tensor>& tensors,
                             bool in_place);

// An allocation's owner is a Tensor. PyTorch reuses freed memory only in stream order.
class TorchFramework final : public Framework {
 public:
  Allocation allocate(Device device, DType dtype, const Shape& sizes) override;
  void linear(const Input& x, const Input& weight, const std::optional<Input>& bias,
              const Output& out) override;
};

void* current_stream(Device device);

[[noreturn]] void throw_out_of_memory(Device device, const std::string& what);

}  // namespace hyperfuse::binding
