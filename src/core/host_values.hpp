// A tensor's values where the host can check them.
#pragma once

#include <cstddef>
#include <vector>

#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

// Checking GPU values synchronises, so it needs HYPERFUSE_CHECK=1 and no graph capture.
bool may_check_values(Device device, void* stream);

class HostValues {
 public:
  HostValues(const Input& tensor, void* stream);

  // Host address of the values, with the tensor's own strides.
  const void* data() const { return data_; }

 private:
  std::vector<std::byte> copy_;
  const void* data_;
};

}  // namespace hyperfuse
