// Checked calls of `target_rows`, and of the step that moves those rows. They are little work, so
// the CPU has only the reference.
#pragma once

#include "core/call.hpp"
#include "core/offsets.hpp"

namespace hyperfuse::hstu {

enum class BadTargets : std::uint8_t { offsets = 1, length, count, sum };

[[noreturn]] void reject_targets(const BadValue& found);

struct TargetRowsParams {
  int sequences;
  std::int64_t total, targets;
  Integers seq_offsets, seq_lengths, num_targets, target_ends;
  std::int64_t *q_offsets, *rows;

  HF_HOST_DEVICE std::int64_t start(int index) const {
    return index > 0 ? target_ends[index - 1] : 0;
  }

  // Writes an entry of `q_offsets`, from 0 to B, and checks the sequence that starts there.
  HF_HOST_DEVICE BadValue visit_offset(int index) const {
    q_offsets[index] = smaller(clamp_position(start(index)), static_cast<int>(targets));
    if (index < sequences) return bad_sequence(index);
    return start(index) == targets ? BadValue{} : bad(BadTargets::sum, 0, targets, start(index));
  }

  // Any values are safe.
  HF_HOST_DEVICE std::int64_t row_of(std::int64_t target) const {
    if (sequences == 0) return -1;
    int index = sequence_of(target_ends, sequences, target);
    index += target_ends[index] <= target ? 1 : 0;
    if (index == sequences || bad_sequence(index) || start(index) < 0) return -1;
    const std::int64_t place = target - start(index);
    if (place < 0 || place >= num_targets[index]) return -1;
    return seq_offsets[index] + length(index) - num_targets[index] + place;
  }

 private:
  HF_HOST_DEVICE std::int64_t slot(int index) const {
    return seq_offsets[index + 1] - seq_offsets[index];
  }
  HF_HOST_DEVICE std::int64_t length(int index) const {
    return seq_lengths ? seq_lengths[index] : slot(index);
  }

  HF_HOST_DEVICE BadValue bad_sequence(int index) const {
    if (const BadValue found = bad_offsets(BadTargets::offsets, seq_offsets, index, total))
      return found;
    if (length(index) < 0 || length(index) > slot(index))
      return bad(BadTargets::length, index, length(index), slot(index));
    const std::int64_t count = num_targets[index];
    return count < 0 || count > length(index) ? bad(BadTargets::count, index, count, length(index))
                                              : BadValue{};
  }
};

struct MoveRowsParams {
  std::int64_t count, total, width;  // `total` counts the rows of the whole side.
  DType dtype;
  bool adds;
  Integers rows;
  InputRows from;
  OutputRows to;

  HF_HOST_DEVICE bool exists(std::int64_t row) const { return row >= 0 && row < total; }
};

namespace reference {
void run(const TargetRowsParams& params, Call& call);
void run(const MoveRowsParams& params, Call& call);
}  // namespace reference

namespace sm80 {
void run(const TargetRowsParams& params, Call& call);
void run(const MoveRowsParams& params, Call& call);
}  // namespace sm80

}  // namespace hyperfuse::hstu
