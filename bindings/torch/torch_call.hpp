// What every operator's binding does: describe tensors to the core, and allocate for it.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "operators.hpp"

namespace hyperfuse::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Library = torch::stable::detail::StableLibrary;

Input input(std::string_view argument, const Tensor& tensor);

inline std::optional<Input> input(std::string_view argument, const MaybeTensor& tensor) {
  return tensor ? std::optional(input(argument, *tensor)) : std::nullopt;
}

inline const Output* member_of(const std::optional<Output>& member) {
  return member ? &*member : nullptr;
}

// Runs an operator on PyTorch's current stream, with outputs and scratch from its allocator.
// Freeing scratch while kernels are still queued is safe: the allocator reuses memory only in
// stream order.
class TorchCall final : public Call {
 public:
  template <class Args>
  explicit TorchCall(const Args& args) {
    plan(args, *this);
    run_queue(current_stream());
  }

  OutputPtr output(std::string_view argument, const Output& given, DType dtype,
                   std::string_view axes, const Shape& sizes) override;

  // What was allocated for that member of the argument struct, if anything.
  MaybeTensor result(const Output* member) const;

  template <class... Outputs>
  auto results(const Outputs&... members) const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): every plan allocates these.
    return std::tuple{result(&members).value()...};
  }

 protected:
  void* take_bytes(std::size_t bytes) override;
  ThreadPool& threads() const override;

 private:
  void* allocate(const Output* member, DType dtype, const Shape& sizes);
  void* current_stream() const;

  std::vector<std::pair<const Output*, Tensor>> allocated_;
};

// For operators with one result.
template <class Args>
Tensor run(const Args& args, const Output& member) {
  return std::get<0>(TorchCall(args).results(member));
}

}  // namespace hyperfuse::binding
