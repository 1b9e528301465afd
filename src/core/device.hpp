// What the core needs from the devices. simd/machine.cpp and gpu/runtime.cpp define it, so that the
// core includes no back end.
#pragma once

#include <cstddef>
#include <vector>

#include "core/portable.hpp"
#include "hyperfuse/backend.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::simd {

inline constexpr bool kBuilt = HYPERFUSE_SIMD;

// `avx512`, `avx2` or `reference`.
Backend best_backend();

}  // namespace hyperfuse::simd

// These exist only if kCudaBuilt.
namespace hyperfuse::gpu {

struct DeviceInfo {
  int capability;  // 90 for Hopper.
  int multiprocessors;
};

// By ordinal; empty without a usable driver.
const std::vector<DeviceInfo>& devices();

// Makes `index` the calling thread's device, and returns the one that was.
int exchange_device(int index);
void restore_device(int index) noexcept;

bool is_capturing(void* stream);

void fill_zeros(void* target, std::size_t bytes, void* stream);

// Waits for the stream.
void copy_to_host(void* target, const void* source, std::size_t bytes, void* stream);

// Selects a GPU tensor's device for a scope; does nothing for the CPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device) {
    if constexpr (kCudaBuilt) {
      if (device.kind != DeviceKind::cuda) return;
      const int previous = exchange_device(device.index);
      if (previous != device.index) previous_ = previous;
    }
  }

  ~DeviceGuard() {
    if constexpr (kCudaBuilt) {
      if (previous_ >= 0) restore_device(previous_);
    }
  }

  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;
};

}  // namespace hyperfuse::gpu
