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

  void fetch(PageTable& table, std::int64_t sequences) {
    fetch(table.cached_lengths, sequences);
    fetch(table.offsets, sequences + 1);
    fetch(table.last_page_lengths, sequences);
    fetch(table.num_targets, sequences);
    if (device_.kind == DeviceKind::cpu) return;
    Integers& entries = table.entries;
    const Input matrix{entries.data,
                       entries.is_int64 ? DType::int64 : DType::int32,
                       {sequences, table.width},
                       device_,
                       {table.sequence_stride, entries.stride}};
    entries.data = copies_.emplace_back(matrix, stream_).data();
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

[[noreturn]] void reject_length(const Batch& batch, int index) {
  const PageTable& table = batch.page_table;
  if (table.offsets) {
    reject("last_page_lengths", "0 to the page size, and a sequence of at most 2^30 items",
           entry(table.last_page_lengths, index));
  }
  if (table) {
    reject("cached_lengths", "at least 0, and a sequence of at most 2^30 items",
           entry(table.cached_lengths, index));
  }
  const std::int64_t slot = batch.seq_offsets[index + 1] - batch.seq_offsets[index];
  reject("seq_lengths", "0 to the " + to_string(slot) + " rows of its slot",
         entry(batch.seq_lengths, index));
}

Sequence checked_sequence(const Batch& batch, int index) {
  const PageTable& table = batch.page_table;
  Sequence sequence{};
  switch (batch.read(index, sequence)) {
    case SequenceError::length:
      reject_length(batch, index);
    case SequenceError::query_length:
      reject("q_lengths",
             "0 to the " + to_string(batch.q_offsets[index + 1] - batch.q_offsets[index]) +
                 " rows of its slot",
             entry(batch.q_lengths, index));
    case SequenceError::queries:
      reject("q_offsets", "at most as many queries as the " + to_string(sequence.length) + " items",
             to_string(sequence.length - sequence.first_query) + in_sequence(index));
    case SequenceError::targets:
      reject_targets(table ? table.num_targets : batch.num_targets, index, sequence.length);
    case SequenceError::context:
      reject("num_contexts", "at least 0", entry(batch.num_contexts, index));
    case SequenceError::too_long:
      if (!table) reject_too_long(batch.longest, index, sequence.length);
      reject("page_table",
             to_string(table.pages_for(batch.stored(sequence))) + " pages for the " +
                 to_string(batch.stored(sequence)) + " items" + in_sequence(index),
             "rows of " + to_string(table.width));
    case SequenceError::offsets:
    case SequenceError::none:
      break;
  }
  return sequence;
}

void check_pages(const Batch& batch, const Sequence& sequence) {
  const PageTable& table = batch.page_table;
  for (int number = 0; number < table.pages_for(batch.stored(sequence)); ++number) {
    const std::int64_t page = table.page(sequence.index, number);
    if (table.is_in_pool(page)) continue;
    reject("page_table", "numbers of the " + to_string(table.pages) + " pages",
           to_string(page) + " for page " + to_string(number) + in_sequence(sequence.index));
  }
}

}  // namespace

void check_attention_values(Batch batch, RelativeBiasParams relative, Device device, void* stream) {
  if (!may_check_values(device, stream)) return;
  HostVectors host(device, stream);
  host.fetch(batch.seq_offsets, batch.sequences + 1);
  host.fetch(batch.q_offsets, batch.sequences + 1);
  host.fetch(batch.seq_lengths, batch.sequences);
  host.fetch(batch.num_targets, batch.sequences);
  host.fetch(batch.q_lengths, batch.sequences);
  host.fetch(batch.num_contexts, batch.sequences);
  host.fetch(batch.page_table, batch.sequences);
  host.fetch(relative.timestamps, batch.key_rows);
  host.fetch(relative.query_timestamps, batch.query_rows);

  const PageTable& table = batch.page_table;
  if (!table) check_offsets("seq_offsets", batch.seq_offsets, batch.sequences, batch.key_rows, "k");
  if (table.offsets)
    check_offsets("page_offsets", table.offsets, batch.sequences, table.width, "page_table");
  check_offsets("q_offsets", batch.query_offsets(), batch.sequences, batch.query_rows, "q");
  for (int i = 0; i < batch.sequences; ++i) {
    const Sequence sequence = checked_sequence(batch, i);
    if (table) check_pages(batch, sequence);
    if (!relative.has_floating_times()) continue;
    check_times("timestamps", relative.timestamps,
                sequence.k_row_offset + (table ? sequence.first_query : 0),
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
