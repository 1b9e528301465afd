// The calls of the public C++ interface, whose memory is the caller's.
#pragma once

#include "core/call.hpp"

namespace hyperfuse {

// Measures the workspace. It returns dummy non-null addresses, since a plan may test for null.
class CountingCall : public Call {
 public:
  using Call::Call;

  OutputPtr output(std::string_view argument, const Output& given, DType dtype,
                   std::string_view axes, const Shape& sizes) override;

  std::size_t bytes() const { return used_; }

 protected:
  void* take_bytes(std::size_t bytes) override;

 private:
  std::size_t used_ = 0;
};

class WorkspaceCall final : public CountingCall {
 public:
  using CountingCall::CountingCall;

  OutputPtr output(std::string_view argument, const Output& given, DType dtype,
                   std::string_view axes, const Shape& sizes) override;
  OutputRows output_rows(std::string_view argument, const Output& given, DType dtype,
                         std::string_view axes, const Shape& sizes) override;

  // Throws unless the workspace holds all that was taken.
  void finish() const;

 protected:
  void* take_bytes(std::size_t bytes) override;
};

}  // namespace hyperfuse
