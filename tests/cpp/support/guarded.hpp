// Memory between guard values, on either kind of device.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <span>
#include <vector>

#include "core/portable.hpp"
#include "hyperfuse/tensor.hpp"

#if HYPERFUSE_CUDA
#include <cuda_runtime_api.h>
#endif

namespace hyperfuse {

// Every type reads the filling as NaN or -1, so a stray read shows as well as a stray write.
class Guarded {
 public:
  Guarded(std::size_t bytes, [[maybe_unused]] Device device, const auto& write_contents)
      : host_(bytes + 2 * kGuardBytes, kFilling) {
    write_contents(host_.data() + kGuardBytes);
#if HYPERFUSE_CUDA
    if (device.kind != DeviceKind::cuda) return;
    void* memory = nullptr;
    // A kernel's fault on a null pointer would fail every later test too.
    if (cudaMalloc(&memory, host_.size()) != cudaSuccess) throw std::bad_alloc();
    gpu_ = {static_cast<std::byte*>(memory), cudaFree};
    EXPECT_EQ(cudaMemcpy(memory, host_.data(), host_.size(), cudaMemcpyDefault), cudaSuccess);
#endif
  }

  Guarded(std::size_t bytes, Device device) : Guarded(bytes, device, [](void* /*data*/) {}) {}

  void* address() { return (gpu_ ? gpu_.get() : host_.data()) + kGuardBytes; }

  // Returns the contents, on the host.
  const void* check_guards() {
#if HYPERFUSE_CUDA
    if (gpu_) {
      EXPECT_EQ(cudaMemcpy(host_.data(), gpu_.get(), host_.size(), cudaMemcpyDefault), cudaSuccess);
    }
#endif
    EXPECT_EQ(std::ranges::count(std::span(host_).first(kGuardBytes), kFilling), kGuardBytes);
    EXPECT_EQ(std::ranges::count(std::span(host_).last(kGuardBytes), kFilling), kGuardBytes);
    return host_.data() + kGuardBytes;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr std::size_t kGuardBytes = 0;  // The sanitizer's own see every access.
#else
  static constexpr std::size_t kGuardBytes = 16384 + kAlignment;  // And no more aligned than that.
#endif
  static constexpr std::byte kFilling{0xFF};

  std::vector<std::byte> host_;
  std::shared_ptr<std::byte> gpu_;
};

}  // namespace hyperfuse
