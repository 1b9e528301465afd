#include "core/host_values.hpp"

#include "core/check.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"

namespace hyperfuse {

bool may_check_values(Device device, [[maybe_unused]] void* stream) {
  if constexpr (kCudaBuilt) {
    if (device.kind == DeviceKind::cuda) return checks_gpu_values() && !gpu::is_capturing(stream);
  }
  return device.kind == DeviceKind::cpu;
}

const void* HostValues::fetch(const Input& tensor) {
  if constexpr (kCudaBuilt) {
    if (tensor.device.kind == DeviceKind::cpu || tensor.data == nullptr ||
        element_count(tensor.sizes) == 0)
      return tensor.data;
    // All the bytes from the lowest element to the highest, whatever the strides' signs.
    const int size = size_of(tensor.dtype);
    std::int64_t lowest = 0;
    std::int64_t highest = 0;
    for (std::size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
      const std::int64_t reach = (tensor.sizes[axis] - 1) * stride_of(tensor, axis) * size;
      (reach < 0 ? lowest : highest) += reach;
    }
    std::vector<std::byte>& copy = copies_.emplace_back(highest - lowest + size);
    gpu::copy_to_host(copy.data(), static_cast<const std::byte*>(tensor.data) + lowest, copy.size(),
                      stream_);
    return copy.data() - lowest;
  }
  return tensor.data;
}

}  // namespace hyperfuse
