// A tensor's values where the host can check them.
#pragma once

#include <cstddef>
#include <vector>

#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

// On the GPU that synchronises, so it needs HYPERFUSE_CHECK and a stream that is not being
// captured.
bool may_check_values(Device device, void* stream);

class HostValues {
 public:
  HostValues(const Input& tensor, void* stream);

  // In place of the tensor's own, with the same strides.
  const void* data() const { return data_; }

 private:
  std::vector<std::byte> copy_;
  const void* data_;
};

}  // namespace hyperfuse
