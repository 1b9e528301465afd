#include "hstu/plan/check_values.hpp"

#include <sstream>
#include <string>
#include <vector>

#include "core/check.hpp"
#include "core/host_values.hpp"

namespace hyperfuse::hstu {
namespace {

using std::to_string;

// Points vectors at values that the host can read, which last as long as this does.
class HostVectors {
 public:
  HostVectors(Device device, void* stream) : device_(device), stream_(stream) {}

  void fetch(Integers& values, std::int64_t count) {
    fetch(values, values.is_int64 ? DType::int64 : DType::int32, count);
  }

  void fetch(TimeVector& times, std::int64_t count) {
    if (times.is_floating()) fetch(times, times.dtype, count);
  }

 private:
  void fetch(auto& values, DType dtype, std::int64_t count) {
    if (device_.kind == DeviceKind::cpu) return;
    const Input vector{values.data, dtype, {count}, device_, {values.stride}};
    values.data = copies_.emplace_back(vector, stream_).data();
  }

  Device device_;
  void* stream_;
  std::vector<HostValues> copies_;
};

std::string entry(const Integers& values, int index) {
  return to_string(values[index]) + " at index " + to_string(index);
}

std::string in_sequence(int index) { return " in sequence " + to_string(index); }

void check_offsets(std::string_view argument, const Integers& offsets, int sequences,
                   std::int64_t rows, const char* tensor) {
  for (int i = 0; i <= sequences; ++i) {
    const bool falls = i > 0 && offsets[i] < offsets[i - 1];
    if (!falls && offsets[i] >= 0 && offsets[i] <= rows) continue;
    reject(argument,
           "values that never fall, from 0 to the " + to_string(rows) + " rows of " + tensor,
           entry(offsets, i) + (falls ? ", after " + to_string(offsets[i - 1]) : ""));
  }
}

void check_times(std::string_view argument, const TimeVector& times, std::int64_t begin,
                 std::int64_t end) {
  for (std::int64_t row = begin; times.is_floating() && row < end; ++row) {
    if (times.is_valid(row)) continue;
    reject(argument, "finite values within 2^63 of 0",
           (std::ostringstream{} << times.stored<double>(row) << " at index " << row).str());
  }
}

[[noreturn]] void reject_targets(const Integers& num_targets, int index, std::int64_t length) {
  reject("num_targets", "0 to the " + to_string(length) + " items of its sequence",
         entry(num_targets, index));
}

[[noreturn]] void reject_too_long(std::int64_t longest, int index, std::int64_t length) {
  reject("max_seq_len",
         "room in bias and mask for the " + to_string(length) + " items" + in_sequence(index),
         to_string(longest));
}

Sequence checked_sequence(const Batch& batch, int index) {
  Sequence sequence{};
  const SequenceError error = batch.read(index, sequence);
  if (error == SequenceError::length) {
    const std::int64_t slot = batch.seq_offsets[index + 1] - batch.seq_offsets[index];
    reject("seq_lengths", "0 to the " + to_string(slot) + " rows of its slot",
           entry(batch.seq_lengths, index));
  }
  if (error == SequenceError::queries) {
    reject("q_offsets", "at most as many queries as the " + to_string(sequence.length) + " items",
           to_string(sequence.length - sequence.first_query) + in_sequence(index));
  }
  if (error == SequenceError::targets) reject_targets(batch.num_targets, index, sequence.length);
  if (error == SequenceError::too_long) reject_too_long(batch.longest, index, sequence.length);
  return sequence;
}

}  // namespace

void check_attention_values(Batch batch, RelativeBiasParams relative, Device device, void* stream) {
  if (!may_check_values(device, stream)) return;
  HostVectors host(device, stream);
  host.fetch(batch.seq_offsets, batch.sequences + 1);
  host.fetch(batch.q_offsets, batch.sequences + 1);
  host.fetch(batch.seq_lengths, batch.sequences);
  host.fetch(batch.num_targets, batch.sequences);
  host.fetch(relative.timestamps, batch.key_rows);
  host.fetch(relative.query_timestamps, batch.query_rows);

  check_offsets("seq_offsets", batch.seq_offsets, batch.sequences, batch.key_rows, "k");
  check_offsets("q_offsets", batch.query_offsets(), batch.sequences, batch.query_rows, "q");
  for (int i = 0; i < batch.sequences; ++i) {
    const Sequence sequence = checked_sequence(batch, i);
    if (!relative.has_floating_times()) continue;
    check_times("timestamps", relative.timestamps, sequence.k_row_offset,
                sequence.k_row_offset + sequence.length);
    check_times("query_timestamps", relative.query_timestamps,
                sequence.q_row_offset + sequence.first_query,
                sequence.q_row_offset + sequence.length);
  }
}

void check_cache_values(CacheRowsParams problem, Device device, void* stream) {
  if (!may_check_values(device, stream)) return;
  HostVectors host(device, stream);
  host.fetch(problem.seq_offsets, problem.sequences + 1);
  host.fetch(problem.lengths, problem.sequences);
  host.fetch(problem.num_targets, problem.sequences);
  host.fetch(problem.timestamps, problem.rows);
  host.fetch(problem.query_timestamps, problem.rows);

  check_offsets("seq_offsets", problem.seq_offsets, problem.sequences, problem.rows, "x");
  for (int i = 0; i < problem.sequences; ++i) {
    const CacheSlot slot = problem.slot(i);
    if (!slot.is_length_valid(problem.capacity)) {
      reject("cache", "lengths from 0 to its capacity of " + to_string(problem.capacity),
             entry(problem.lengths, i));
    }
    if (slot.length() > problem.capacity) {
      reject("cache", "room for " + to_string(slot.length()) + " items" + in_sequence(i),
             "a capacity of " + to_string(problem.capacity));
    }
    if (slot.length() > problem.longest) reject_too_long(problem.longest, i, slot.length());
    if (!slot.are_targets_valid()) reject_targets(problem.num_targets, i, slot.length());
    check_times("timestamps", problem.timestamps, slot.begin, slot.end);
    check_times("query_timestamps", problem.query_timestamps, slot.begin, slot.end);
  }
}

}  // namespace hyperfuse::hstu
