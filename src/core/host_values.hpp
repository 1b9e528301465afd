// Tensors' values where the host can check them.
#pragma once

#include <cstddef>
#include <vector>

#include "core/offsets.hpp"

namespace hyperfuse {

// Checking GPU values synchronises, so it needs HYPERFUSE_CHECK=1 and no graph capture.
bool may_check_values(Device device, void* stream);

// Copies values from a GPU, for as long as it lives. On the CPU it copies nothing.
class HostValues {
 public:
  HostValues(Device device, void* stream) : device_(device), stream_(stream) {}

  // Returns the host's address of the values, which keep their strides.
  const void* fetch(const Input& tensor);

  // Points a vector at its copy.
  void fetch(auto& vector, DType dtype, std::int64_t count) {
    if (device_.kind == DeviceKind::cpu) return;
    vector.data = fetch({vector.data, dtype, {count}, device_, {vector.stride}});
  }

  void fetch(Integers& vector, std::int64_t count) {
    fetch(vector, vector.is_int64 ? DType::int64 : DType::int32, count);
  }

 private:
  Device device_;
  void* stream_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace hyperfuse
