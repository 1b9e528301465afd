// What every operator's binding does: describe tensors to the core, and allocate for it.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>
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

// For a view of memory that the operator may write to.
inline Output writable(Input view) {
  return {const_cast<void*>(view.data), view.dtype, std::move(view.sizes), view.device,
          std::move(view.strides)};
}

// A tensor on the view's memory, which it does not own.
Tensor tensor_of(const Input& view);

Shape contiguous_strides(const Shape& sizes);

// Uninitialised and contiguous.
Tensor allocate(Device device, DType dtype, const Shape& sizes);

[[noreturn]] void throw_out_of_memory(Device device, const std::string& what);

// The kernels of the last operator that this thread ran.
std::vector<KernelChoice>& last_kernels();

// How many calls have appended to pages, in any thread.
std::atomic<std::int64_t>& appending_calls();

// The tensors that stand for the outputs of an argument struct.
class Results {
 public:
  void add(const Output& member, MaybeTensor tensor);
  // Empty if the operator did not make that output.
  MaybeTensor find(const Output& member) const;
  MaybeTensor find(const std::optional<Output>& member) const;
  Tensor at(const Output& member) const;
  StableIValue boxed(const Output& member, bool is_optional) const;

 private:
  std::vector<std::pair<const Output*, Tensor>> tensors_;
};

// Runs an operator on PyTorch's current stream, with outputs and scratch from its allocator.
// Freeing scratch while kernels are still queued is safe: the allocator reuses memory only in
// stream order.
class TorchCall final : public Call {
 public:
  template <class Args>
  TorchCall(const Args& args, Results& results) : results_(results) {
    try {
      plan(args, *this);
      run_queue(current_stream(device()));
    } catch (const std::bad_alloc&) {
      throw_out_of_memory(Device{}, "its working memory");
    }
    last_kernels().push_back(kernel());
  }

  OutputPtr output(std::string_view argument, const Output& given, DType dtype,
                   std::string_view axes, const Shape& sizes) override;
  OutputRows output_rows(std::string_view argument, const Output& given, DType dtype,
                         std::string_view axes, const Shape& sizes) override;

  static void* current_stream(Device device);

 protected:
  void* take_bytes(std::size_t bytes) override;
  ThreadPool& threads() const override { return threads_; }

 private:
  Results& results_;
  std::vector<Tensor> scratch_;
  std::span<std::byte> arena_;  // What is left of it.
  mutable TorchThreads threads_;
};

template <class Args>
Results run(const Args& args) {
  if constexpr (requires { args.append; }) appending_calls() += args.append ? 1 : 0;
  Results results;
  const TorchCall call(args, results);
  return results;
}

}  // namespace hyperfuse::binding
