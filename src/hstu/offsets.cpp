#include "hstu/offsets.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "core/check.hpp"
#include "core/layout.hpp"
#include "core/number.hpp"
#include "gpu/runtime.hpp"

namespace hyperfuse::hstu {
namespace {

void check_on_host(const Integers& offsets, std::int64_t count, std::int64_t rows) {
  for (std::int64_t i = 0; i < count; ++i) {
    const bool falls = i > 0 && offsets[i] < offsets[i - 1];
    if (!falls && offsets[i] >= 0 && offsets[i] <= rows) continue;
    reject("seq_offsets",
           "values that never fall, from 0 to the " + std::to_string(rows) + " rows of k",
           std::to_string(offsets[i]) + " at index " + std::to_string(i) +
               (falls ? ", after " + std::to_string(offsets[i - 1]) : ""));
  }
}

}  // namespace

Integers integers_of(const Input& vector) {
  return {.data = vector.data,
          .stride = stride_of(vector, 0),
          .is_int64 = vector.dtype == DType::int64};
}

void check_offset_values(const Input& seq_offsets, std::int64_t rows, void* stream) {
  Integers offsets = integers_of(seq_offsets);
  const std::int64_t count = seq_offsets.sizes[0];
  if (seq_offsets.device.kind == DeviceKind::cpu) return check_on_host(offsets, count, rows);
  if constexpr (kCudaBuilt) {
    if (!checks_gpu_values() || gpu::is_capturing(stream)) return;
    // All the bytes from the lowest entry to the highest, whatever the stride's sign.
    const int size = size_of(seq_offsets.dtype);
    const std::int64_t reach = (count - 1) * offsets.stride * size;
    const std::int64_t lowest = std::min<std::int64_t>(reach, 0);
    std::vector<std::byte> host(std::abs(reach) + size);
    gpu::copy_to_host(host.data(), static_cast<const std::byte*>(offsets.data) + lowest,
                      host.size(), stream);
    offsets.data = host.data() - lowest;
    check_on_host(offsets, count, rows);
  }
}

}  // namespace hyperfuse::hstu
