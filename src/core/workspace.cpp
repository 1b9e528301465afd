#include "core/workspace.hpp"

#include <string>

#include "core/check.hpp"
#include "core/layout.hpp"

namespace hyperfuse {
namespace {

void* placeholder() {
  alignas(kAlignment) static std::byte unused;
  return &unused;
}

}  // namespace

void* CountingCall::own_output(const Output& /*given*/, DType /*dtype*/, const Shape& /*sizes*/) {
  return placeholder();
}

void* CountingCall::take_bytes(std::size_t bytes) {
  constexpr std::size_t kCacheLine = 128;
  used_ = round_up(used_, kCacheLine) + bytes;
  return placeholder();
}

void* WorkspaceCall::take_bytes(std::size_t bytes) {
  void* const missing = CountingCall::take_bytes(bytes);
  const std::size_t end = this->bytes();
  if (context().workspace == nullptr || end > context().workspace_bytes) return missing;
  return static_cast<std::byte*>(context().workspace) + (end - bytes);
}

void WorkspaceCall::finish() const {
  const std::size_t given = context().workspace == nullptr ? 0 : context().workspace_bytes;
  if (given < bytes()) {
    reject("workspace", "at least " + std::to_string(bytes()) + " bytes", std::to_string(given));
  }
  if (bytes() > 0 && !is_aligned(context().workspace)) {
    reject("workspace", "a 16-byte aligned address", "one that is not");
  }
  run_queue(context().stream);
}

}  // namespace hyperfuse
