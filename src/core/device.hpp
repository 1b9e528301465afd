// What the core needs from the devices. simd/machine.cpp and gpu/runtime.cpp define it, so that the
// core includes no back end.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "core/portable.hpp"
#include "hyperfuse/backend.hpp"

namespace hyperfuse::simd {

inline constexpr bool kBuilt = HYPERFUSE_SIMD;

#ifdef __aarch64__
inline constexpr bool kIsArm = true;
#else
inline constexpr bool kIsArm = false;
#endif

// `avx512`, `avx2`, `neon` or `reference`.
Backend best_backend();

inline bool runs_here(Backend backend) {
  const Backend best = best_backend();
  return backend == best || backend == Backend::reference ||
         (backend == Backend::avx2 && best == Backend::avx512);
}

}  // namespace hyperfuse::simd

// These exist only if kCudaBuilt.
namespace hyperfuse::gpu {

struct DeviceInfo {
  int capability;  // 90 for Hopper.
  int multiprocessors;
};

// By ordinal; empty without a usable driver.
const std::vector<DeviceInfo>& devices();

// Makes the device's primary context current, and returns the context that was, which may be null.
// If one of that device is current already, such as the caller's own, it does and returns nothing.
std::optional<void*> exchange_context(int device);
void restore_context(void* context) noexcept;

bool is_capturing(void* stream);

// Throws if the stream's context has a sticky error, or its capture has failed. Does not wait.
void check_stream(void* stream);

void fill_zeros(void* target, std::size_t bytes, void* stream);
void fill_zeros(void* target, std::size_t pitch, std::size_t row_bytes, std::size_t rows,
                void* stream);

// Host memory that every GPU's kernels can write at the same address. It works during a capture.
void* allocate_mapped(std::size_t bytes);
void free_mapped(void* data) noexcept;

void wait_for(void* stream);

// Waits for the stream.
void copy_to_host(void* target, const void* source, std::size_t bytes, void* stream);

// Selects a GPU tensor's device for a scope; does nothing for the CPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device) {
    if constexpr (kCudaBuilt) {
      if (device.kind == DeviceKind::cuda) previous_ = exchange_context(device.index);
    }
  }

  ~DeviceGuard() {
    if constexpr (kCudaBuilt) {
      if (previous_) restore_context(*previous_);
    }
  }

  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  std::optional<void*> previous_;
};

}  // namespace hyperfuse::gpu
