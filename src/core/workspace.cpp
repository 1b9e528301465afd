#include "core/workspace.hpp"

#include <string>

#include "core/check.hpp"
#include "core/gather.hpp"
#include "core/layout.hpp"
#include "core/number.hpp"

namespace hyperfuse {

void* Workspace::take_bytes(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  constexpr std::size_t kCacheLine = 128;
  const std::size_t start = round_up(used_, kCacheLine);
  used_ = start + bytes;
  const bool fits = context_.workspace != nullptr && used_ <= context_.workspace_bytes;
  return fits ? static_cast<std::byte*>(context_.workspace) + start : nullptr;
}

const void* Workspace::dense(const Input& input, DType dtype) {
  const std::int64_t count = element_count(input.sizes);
  const bool aligned = input.device.kind == DeviceKind::cpu || is_aligned(input.data);
  if (count == 0 || (input.dtype == dtype && aligned && is_contiguous(input))) return input.data;
  void* target = take_bytes(count * size_of(dtype));
  copies_.push_back({.source = &input, .target = target, .dtype = dtype});
  return target;
}

void Workspace::prepare() const {
  const std::size_t given = context_.workspace == nullptr ? 0 : context_.workspace_bytes;
  if (given < used_) {
    reject("workspace", "at least " + std::to_string(used_) + " bytes", std::to_string(given));
  }
  if (used_ > 0 && !is_aligned(context_.workspace)) {
    reject("workspace", "a 16-byte aligned address", "one that is not");
  }
  for (const Copy& copy : copies_) {
    if (copy.source->device.kind == DeviceKind::cpu) {
      gather_on_cpu(*copy.source, copy.target, copy.dtype);
    } else if constexpr (kCudaBuilt) {
      gather_on_gpu(*copy.source, copy.target, copy.dtype, context_.stream);
    }
  }
}

}  // namespace hyperfuse
