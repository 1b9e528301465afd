#include "torch_call.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/check.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "core/portable.hpp"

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

}  // namespace

Input input(std::string_view argument, const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  // The operators are registered for these two kinds of device only.
  const Device device =
      tensor.is_cuda() ? Device{DeviceKind::cuda, tensor.get_device_index()} : Device{};
  return {.data = tensor.const_data_ptr(),
          .dtype = dtype_of(argument, tensor),
          .sizes = {sizes.begin(), sizes.end()},
          .device = device,
          .strides = {strides.begin(), strides.end()}};
}

Tensor tensor_of(const Input& view) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      const_cast<void*>(view.data), std::ssize(view.sizes), view.sizes.data(), view.strides.data(),
      0, torch_code(view.dtype), torch_code(view.device), view.device.index, &handle));
  return Tensor(handle);
}

Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  for (std::size_t axis = sizes.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(sizes[axis], 1);
  }
  return strides;
}

Tensor allocate(Device device, DType dtype, const Shape& sizes) {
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
      if (on_gpu) gpu::check_stream(TorchCall::current_stream(device));
    }
    throw_out_of_memory(device, "a tensor of shape " + to_string(sizes));
  }
  Tensor tensor(handle);
  if (!on_gpu) advise_huge_pages(tensor.mutable_data_ptr(), element_count(sizes) * size_of(dtype));
  return tensor;
}

// Tools that search for a batch size know these words.
void throw_out_of_memory(Device device, const std::string& what) {
  throw std::runtime_error(std::string(device.kind == DeviceKind::cuda ? "CUDA" : "CPU") +
                           " out of memory. hyperfuse could not allocate " + what);
}

std::vector<KernelChoice>& last_kernels() {
  thread_local std::vector<KernelChoice> last;
  return last;
}

std::atomic<std::int64_t>& appending_calls() {
  static std::atomic<std::int64_t> count = 0;
  return count;
}

void Results::add(const Output& member, MaybeTensor tensor) {
  if (tensor) tensors_.emplace_back(&member, std::move(*tensor));
}

MaybeTensor Results::find(const Output& member) const {
  for (const auto& [owner, tensor] : tensors_) {
    if (owner == &member) return tensor;
  }
  return std::nullopt;
}

MaybeTensor Results::find(const std::optional<Output>& member) const {
  return member ? find(*member) : std::nullopt;
}

Tensor Results::at(const Output& member) const {
  if (MaybeTensor tensor = find(member)) return std::move(*tensor);
  throw std::logic_error("an operator's plan left out a result of its table");
}

StableIValue Results::boxed(const Output& member, bool is_optional) const {
  using torch::stable::detail::from;
  return is_optional ? from(find(member)) : from(at(member));
}

// Only the whole layer brings its own memory.
OutputPtr TorchCall::output(std::string_view argument, const Output& given, DType dtype,
                            std::string_view axes, const Shape& sizes) {
  if (!given.sizes.empty()) {
    check_output(argument, given, device(), dtype, axes, sizes);
    return {given.data};
  }
  const Tensor tensor = allocate(device(), dtype, sizes);
  results_.add(given, tensor);
  return {tensor.mutable_data_ptr()};
}

OutputRows TorchCall::output_rows(std::string_view argument, const Output& given, DType dtype,
                                  std::string_view axes, const Shape& sizes) {
  if (given.sizes.empty()) return Call::output_rows(argument, given, dtype, axes, sizes);
  return checked_output_rows(argument, given, device(), dtype, axes, sizes);
}

// An allocation costs half as much as a launch, so small requests share one.
void* TorchCall::take_bytes(std::size_t bytes) {
  constexpr std::size_t kCacheLine = 128;
  constexpr std::size_t kArenaBytes = std::size_t{64} << 10U;
  bytes = round_up(bytes, kCacheLine);
  const auto allocate_bytes = [&](std::size_t count) {
    const Shape sizes{static_cast<std::int64_t>(count / sizeof(float))};
    return static_cast<std::byte*>(
        scratch_.emplace_back(allocate(device(), DType::float32, sizes)).mutable_data_ptr());
  };
  if (bytes > kArenaBytes) return allocate_bytes(bytes);
  if (bytes > arena_.size()) arena_ = {allocate_bytes(kArenaBytes), kArenaBytes};
  return std::exchange(arena_, arena_.subspan(bytes)).data();
}

void* TorchCall::current_stream(Device device) {
  void* stream = nullptr;
  if (device.kind == DeviceKind::cuda)
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &stream));
  return stream;
}

}  // namespace hyperfuse::binding
