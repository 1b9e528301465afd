#include "hstu/batch.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "core/check.hpp"
#include "gpu/runtime.hpp"

namespace hyperfuse::hstu {
namespace {

using std::to_string;

std::string entry(const Integers& values, int index) {
  return to_string(values[index]) + " at index " + to_string(index);
}

void check_offsets(std::string_view argument, const Integers& offsets, int sequences, int rows,
                   const char* tensor) {
  for (int i = 0; i <= sequences; ++i) {
    const bool falls = i > 0 && offsets[i] < offsets[i - 1];
    if (!falls && offsets[i] >= 0 && offsets[i] <= rows) continue;
    reject(argument,
           "values that never fall, from 0 to the " + to_string(rows) + " rows of " + tensor,
           entry(offsets, i) + (falls ? ", after " + to_string(offsets[i - 1]) : ""));
  }
}

void check_on_host(const Batch& batch) {
  check_offsets("seq_offsets", batch.seq_offsets, batch.sequences, batch.key_rows, "k");
  check_offsets("q_offsets", batch.query_offsets(), batch.sequences, batch.query_rows, "q");
  for (int i = 0; i < batch.sequences; ++i) {
    Sequence sequence{};
    const Fault fault = batch.read(i, sequence);
    if (fault == Fault::none) continue;
    const std::string length = to_string(sequence.length);
    const std::string which = " in sequence " + to_string(i);
    if (fault == Fault::length) {
      const std::int64_t slot = batch.seq_offsets[i + 1] - batch.seq_offsets[i];
      reject("seq_lengths", "0 to the " + to_string(slot) + " rows of its slot",
             entry(batch.seq_lengths, i));
    }
    if (fault == Fault::queries) {
      reject("q_offsets", "at most as many queries as the " + length + " items",
             to_string(sequence.length - sequence.first_query) + which);
    }
    if (fault == Fault::targets) {
      reject("num_targets", "0 to the " + length + " items of its sequence",
             entry(batch.num_targets, i));
    }
    reject("max_seq_len", "room in bias and mask for the " + length + " items" + which,
           to_string(batch.longest));
  }
}

// Points `values` at the copy that it returns.
[[maybe_unused]] std::vector<std::byte> download(Integers& values, int count, void* stream) {
  if (!values || count == 0) return {};
  // All the bytes from the lowest entry to the highest, whatever the stride's sign.
  const int size = values.is_int64 ? 8 : 4;
  const std::int64_t reach = (count - 1) * values.stride * size;
  const std::int64_t lowest = std::min<std::int64_t>(reach, 0);
  std::vector<std::byte> host(std::abs(reach) + size);
  if constexpr (kCudaBuilt) {
    gpu::copy_to_host(host.data(), static_cast<const std::byte*>(values.data) + lowest, host.size(),
                      stream);
  }
  values.data = host.data() - lowest;
  return host;
}

}  // namespace

void check_values(Batch batch, Device device, [[maybe_unused]] void* stream) {
  if (device.kind == DeviceKind::cpu) return check_on_host(batch);
  if constexpr (kCudaBuilt) {
    if (!checks_gpu_values() || gpu::is_capturing(stream)) return;
    const auto seq_offsets = download(batch.seq_offsets, batch.sequences + 1, stream);
    const auto q_offsets = download(batch.q_offsets, batch.sequences + 1, stream);
    const auto seq_lengths = download(batch.seq_lengths, batch.sequences, stream);
    const auto num_targets = download(batch.num_targets, batch.sequences, stream);
    check_on_host(batch);
  }
}

}  // namespace hyperfuse::hstu
