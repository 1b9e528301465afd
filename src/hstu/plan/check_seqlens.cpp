#include "hstu/formulas/seqlen.hpp"

#include <string>
#include <vector>

#include "core/check.hpp"
#include "core/host_values.hpp"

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
    const SequenceError error = batch.read(i, sequence);
    if (error == SequenceError::none) continue;
    const std::string length = to_string(sequence.length);
    const std::string which = " in sequence " + to_string(i);
    if (error == SequenceError::length) {
      const std::int64_t slot = batch.seq_offsets[i + 1] - batch.seq_offsets[i];
      reject("seq_lengths", "0 to the " + to_string(slot) + " rows of its slot",
             entry(batch.seq_lengths, i));
    }
    if (error == SequenceError::queries) {
      reject("q_offsets", "at most as many queries as the " + length + " items",
             to_string(sequence.length - sequence.first_query) + which);
    }
    if (error == SequenceError::targets) {
      reject("num_targets", "0 to the " + length + " items of its sequence",
             entry(batch.num_targets, i));
    }
    reject("max_seq_len", ("room in bias and mask for the " + length + " items").append(which),
           to_string(batch.longest));
  }
}

}  // namespace

void check_values(Batch batch, Device device, void* stream) {
  if (!may_check_values(device, stream)) return;
  std::vector<HostValues> copies;
  copies.reserve(4);
  const auto fetch = [&](Integers& values, int count) {
    const DType dtype = values.is_int64 ? DType::int64 : DType::int32;
    const Input vector{values.data, dtype, {count}, device, {values.stride}};
    values.data = copies.emplace_back(vector, stream).data();
  };
  fetch(batch.seq_offsets, batch.sequences + 1);
  fetch(batch.q_offsets, batch.sequences + 1);
  fetch(batch.seq_lengths, batch.sequences);
  fetch(batch.num_targets, batch.sequences);
  check_on_host(batch);
}

}  // namespace hyperfuse::hstu
