// The calls of the public C++ interface, whose memory is the caller's.
#pragma once

#include "core/call.hpp"

namespace hyperfuse {

// Measures the workspace. It returns dummy non-null addresses, since a plan may test for null.
class CountingCall : public Call {
 public:
  using Call::Call;

  std::size_t bytes() const { return used_; }

 protected:
  void* take_bytes(std::size_t bytes) override;
  void* own_output(const Output& given, DType dtype, const Shape& sizes) override;

 private:
  std::size_t used_ = 0;
};

class WorkspaceCall final : public CountingCall {
 public:
  using CountingCall::CountingCall;

  // Throws unless the workspace holds all that was taken.
  void finish() const;

 protected:
  bool brings_output(const Output& /*given*/) const override { return false; }
  void* take_bytes(std::size_t bytes) override;
};

}  // namespace hyperfuse
