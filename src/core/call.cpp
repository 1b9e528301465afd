#include "core/call.hpp"
#include "core/check.hpp"

#include <cstring>
#include <utility>

#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/gather.hpp"
#include "core/host_values.hpp"
#include "core/layout.hpp"

namespace hyperfuse {

void Call::run_on(Device device) {
  limit_ = backend_limit(device);
  kernel_ = {.backend = limit_.backend};
  device_ = device;
}

OutputPtr Call::scratch(std::int64_t count, DType dtype) {
  return {scratch<std::byte>(count * size_of(dtype))};
}

InputPtr Call::contiguous(const Input& input, DType dtype) {
  const std::int64_t count = element_count(input.sizes);
  const bool aligned = !on_gpu() || is_aligned(input.data);
  if (count == 0 || (input.dtype == dtype && aligned && is_contiguous(input))) return {input.data};
  const OutputPtr target = scratch(count, dtype);
  enqueue_copy(input, target, dtype);
  return target.in();
}

void Call::enqueue_copy(const Input& input, OutputPtr target, DType dtype) {
  if (element_count(input.sizes) == 0) return;
  if (!on_gpu()) {
    enqueue_threaded([=](ThreadPool& pool) { gather_on_cpu(input, target.address, dtype, pool); });
  } else if constexpr (kCudaBuilt) {
    enqueue([=](void* stream) { gather_on_gpu(input, target.address, dtype, stream); });
  }
}

InputRows Call::rows(const Input& input) {
  if (is_contiguous(input, 1)) return {{input.data}, row_stride(input)};
  return {contiguous(input, input.dtype), row_size(input.sizes)};
}

OutputPtr Call::output(std::string_view argument, const Output& given, DType dtype,
                       std::string_view axes, const Shape& sizes) {
  if (brings_output(given)) return {own_output(given, dtype, sizes)};
  check_output(argument, given, device_, dtype, axes, sizes);
  return {given.data};
}

OutputRows Call::output_rows(std::string_view argument, const Output& given, DType dtype,
                             std::string_view axes, const Shape& sizes) {
  if (brings_output(given)) return {{own_output(given, dtype, sizes)}, row_size(sizes)};
  return checked_output_rows(argument, given, device_, dtype, axes, sizes);
}

InputPtr Call::aligned_rows(const Input& input) {
  if constexpr (kCudaBuilt) {
    if (on_gpu()) {
      const std::int64_t rows = element_count(input.sizes) / input.sizes.back();
      const OutputPtr target = scratch(rows * aligned_width(input), input.dtype);
      enqueue([=](void* stream) { gather_padded_on_gpu(input, target.address, stream); });
      return target.in();
    }
  }
  return contiguous(input, input.dtype);
}

std::int64_t Call::aligned_width(const Input& input) const {
  return round_up(input.sizes.back(), on_gpu() ? kAlignment / size_of(input.dtype) : 1);
}

Call::Work Call::plan_fallback(const std::function<void()>& plan) {
  std::vector<Work> before = std::exchange(queue_, {});
  plan();
  return [fallback = std::exchange(queue_, std::move(before))](void* stream) {
    for (const Work& work : fallback) work(stream);
  };
}

void Call::enqueue_threaded(std::function<void(ThreadPool&)> work) {
  enqueue([this, work = std::move(work)](void* /*stream*/) { work(threads()); });
}

void Call::enqueue_zeros(OutputPtr target, std::int64_t count, DType dtype) {
  if (count == 0) return;
  enqueue([this, target, bytes = count * size_of(dtype)]([[maybe_unused]] void* stream) {
    if (!on_gpu()) {
      std::memset(target.address, 0, bytes);
    } else if constexpr (kCudaBuilt) {
      gpu::fill_zeros(target.address, bytes, stream);
    }
  });
}

void Call::enqueue_zeros(OutputRows target, std::int64_t rows, std::int64_t width, DType dtype) {
  if (target.stride == width || rows * width == 0) {
    return enqueue_zeros(target.first, rows * width, dtype);
  }
  const std::int64_t pitch = target.stride * size_of(dtype);
  enqueue([=, this, bytes = width * size_of(dtype)]([[maybe_unused]] void* stream) {
    if (!on_gpu()) {
      for (std::int64_t row = 0; row < rows; ++row) {
        std::memset(target.first.as<std::byte>() + row * pitch, 0, bytes);
      }
    } else if constexpr (kCudaBuilt) {
      gpu::fill_zeros(target.first.address, pitch, bytes, rows, stream);
    }
  });
}

void Call::enqueue_gpu_check() {
  if constexpr (kCudaBuilt) {
    if (!on_gpu()) return;
    enqueue([this](void* stream) {
      if (!may_check_values(device_, stream)) return;
      gpu::wait_for(stream);
      errors().check(stream);
    });
  }
}

void Call::run_queue(void* stream) const {
  const gpu::DeviceGuard guard(device_);
  errors().check(stream);
  for (const Work& work : queue_) work(stream);
}

}  // namespace hyperfuse
