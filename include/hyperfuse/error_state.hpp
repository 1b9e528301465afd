#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

struct ErrorSlot;

// Where GPU kernels leave the first bad value that they meet, such as an offset out of range. The
// next call with this state throws the std::invalid_argument that the CPU would have thrown, and
// runs nothing. It must outlive the kernels and the CUDA graphs that use it.
class ErrorState {
 public:
  ErrorState() = default;
  ErrorState(const ErrorState&) = delete;
  ErrorState& operator=(const ErrorState&) = delete;
  ~ErrorState();

  // Throws, once, if a kernel that has run met a bad value. Only then does it wait for `stream`,
  // where the rest of that call may still find the same.
  void check(void* stream = nullptr);

  // How often `check` has thrown.
  std::int64_t thrown() const { return thrown_; }

 private:
  friend class Call;
  ErrorSlot* slot(Device device);

  std::mutex mutex_;
  std::atomic<ErrorSlot*> slot_ = nullptr;
  std::atomic<std::int64_t> thrown_ = 0;
};

// For every call whose context names none.
ErrorState& default_error_state();

}  // namespace hyperfuse
