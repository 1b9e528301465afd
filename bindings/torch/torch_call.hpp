// What every operator's binding does: describe tensors to the core, and allocate for it.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "operators.hpp"
#include "torch_threads.hpp"

namespace hyperfuse::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Library = torch::stable::detail::StableLibrary;

Input input(std::string_view argument, const Tensor& tensor);

// The kernel of the last operator that this thread ran.
std::optional<KernelChoice>& last_kernel();

// Runs an operator on PyTorch's current stream, with outputs and scratch from its allocator.
// Freeing scratch while kernels are still queued is safe: the allocator reuses memory only in
// stream order.
class TorchCall final : public Call {
 public:
  template <class Args>
  explicit TorchCall(const Args& args) {
    try {
      plan(args, *this);
      run_queue(current_stream());
    } catch (const std::bad_alloc&) {
      throw_out_of_memory(Device{}, "its working memory");
    }
    last_kernel() = kernel();
  }

  OutputPtr output(std::string_view argument, const Output& given, DType dtype,
                   std::string_view axes, const Shape& sizes) override;
  OutputRows output_rows(std::string_view argument, const Output& given, DType dtype,
                         std::string_view axes, const Shape& sizes) override;

  // The tensor that was allocated for this member of the argument struct, or None if it is optional
  // and the plan did not ask for it.
  StableIValue boxed_result(const Output& member, bool is_optional) const;

 protected:
  void* take_bytes(std::size_t bytes) override;
  ThreadPool& threads() const override { return threads_; }

 private:
  [[noreturn]] static void throw_out_of_memory(Device device, const std::string& what);
  void* allocate(const Output* member, DType dtype, const Shape& sizes);
  void* current_stream() const;

  std::vector<std::pair<const Output*, Tensor>> allocated_;
  std::span<std::byte> arena_;  // What is left of it.
  mutable TorchThreads threads_;
};

}  // namespace hyperfuse::binding
