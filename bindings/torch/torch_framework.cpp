#include "torch_framework.hpp"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/check.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"

// Weak, because a CPU build of torch lacks it.
// NOLINTNEXTLINE(readability-redundant-declaration)
extern "C" __attribute__((weak)) AOTITorchError
aoti_torch_get_current_cuda_stream(std::int32_t device_index, void** ret_stream);

namespace hyperfuse::binding {
namespace {

std::int32_t torch_code(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return aoti_torch_dtype_bfloat16();
    case DType::float16:
      return aoti_torch_dtype_float16();
    case DType::float32:
      return aoti_torch_dtype_float32();
    case DType::float64:
      return aoti_torch_dtype_float64();
    case DType::int32:
      return aoti_torch_dtype_int32();
    case DType::int64:
      return aoti_torch_dtype_int64();
    case DType::boolean:
      return aoti_torch_dtype_bool();
    case DType::float8_e4m3fn:
      return aoti_torch_dtype_float8_e4m3fn();
  }
  unexpected_dtype(dtype);
}

DType dtype_of(std::string_view argument, const Tensor& tensor) {
  std::int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  using enum DType;
  for (const DType dtype :
       {bfloat16, float32, int64, float16, int32, float64, boolean, float8_e4m3fn}) {
    if (torch_code(dtype) == code) return dtype;
  }
  reject(argument, "dtype bfloat16, float16, float32 or float64 (for counts, int32 or int64)",
         torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(code)));
}

std::int32_t torch_code(Device device) {
  return device.kind == DeviceKind::cuda ? aoti_torch_device_type_cuda()
                                         : aoti_torch_device_type_cpu();
}

// A large tensor is fresh from the system, and faulting it in 4 KB at a time takes longer than most
// operators do. NumPy gives the same advice from the same size on. It may be ignored.
void advise_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

// A tensor on the view's memory, which it does not own.
template <class Void>
Tensor tensor_of(const BasicTensor<Void>& view, bool is_transposed = false) {
  const std::array sizes{view.sizes.back(), view.sizes.front()};
  const std::array strides{view.strides.back(), view.strides.front()};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      const_cast<void*>(static_cast<const void*>(view.data)), std::ssize(view.sizes),
      is_transposed ? sizes.data() : view.sizes.data(),
      is_transposed ? strides.data() : view.strides.data(), 0, torch_code(view.dtype),
      torch_code(view.device), view.device.index, &handle));
  return Tensor(handle);
}

// Operators run on these two kinds of device only.
Device device_of(const Tensor& tensor) {
  return tensor.is_cuda() ? Device{DeviceKind::cuda, tensor.get_device_index()} : Device{};
}

}  // namespace

std::vector<Memory> memories(std::string_view argument, std::vector<Tensor>& tensors,
                             bool in_place) {
  std::vector<Memory> found;
  found.reserve(tensors.size());
  for (Tensor& tensor : tensors) {
    if (!tensor.is_cuda() && !tensor.is_cpu()) continue;
    if (!tensor.is_contiguous()) {
      if (in_place) reject(argument, "contiguous tensors", "another");
      tensor = torch::stable::contiguous(tensor);
    }
    found.push_back({const_cast<void*>(tensor.const_data_ptr()),
                     tensor.numel() * static_cast<std::int64_t>(tensor.element_size()),
                     tensor.dim() > 0 ? tensor.size(0) : 1, device_of(tensor)});
  }
  return found;
}

Input input(std::string_view argument, const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  return {.data = tensor.const_data_ptr(),
          .dtype = dtype_of(argument, tensor),
          .sizes = {sizes.begin(), sizes.end()},
          .device = device_of(tensor),
          .strides = {strides.begin(), strides.end()}};
}

Framework::Allocation TorchFramework::allocate(Device device, DType dtype, const Shape& sizes) {
  AtenTensorHandle handle = nullptr;
  const Shape strides = contiguous_strides(sizes);
  const bool on_gpu = device.kind == DeviceKind::cuda;
  const AOTITorchError error =
      aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), torch_code(dtype),
                               torch_code(device), device.index, &handle);
  if (error != AOTI_TORCH_SUCCESS) {
    // The stable interface only logs the cause, which need not be a lack of memory.
    if constexpr (kCudaBuilt) {
      const gpu::DeviceGuard guard(device);
      if (on_gpu) gpu::check_stream(current_stream(device));
    }
    throw_out_of_memory(device, "a tensor of shape " + to_string(sizes));
  }
  auto tensor = std::make_shared<Tensor>(handle);
  void* const data = tensor->mutable_data_ptr();
  if (!on_gpu) advise_huge_pages(data, element_count(sizes) * size_of(dtype));
  return {data, std::move(tensor)};
}

// Autocast leaves the forms with `out` alone.
void TorchFramework::linear(const Input& x, const Input& weight, const std::optional<Input>& bias,
                            const Output& out) {
  using torch::stable::detail::from;
  // Without a bias, `linear` would only dispatch to `t`, `matmul` and `mm` in turn.
  std::array stack{from(tensor_of(x)), from(tensor_of(weight, !bias)),
                   bias ? from(MaybeTensor(tensor_of(*bias))) : from(tensor_of(out)),
                   bias ? from(tensor_of(out)) : StableIValue{}};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(bias ? "aten::linear" : "aten::mm", "out",
                                               stack.data(), TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // Releases the returned reference.
}

// Tools that search for a batch size know these words.
void throw_out_of_memory(Device device, const std::string& what) {
  throw std::runtime_error(std::string(device.kind == DeviceKind::cuda ? "CUDA" : "CPU") +
                           " out of memory. hyperfuse could not allocate " + what);
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.kind == DeviceKind::cuda)
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &stream));
  return stream;
}

}  // namespace hyperfuse::binding
