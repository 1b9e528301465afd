// The rows of a layer's input that no other row's result needs: padding and targets. The products
// of attention and of the weights' gradients still multiply them by 0, which does not stop a NaN.
#pragma once

#include "core/offsets.hpp"

namespace hyperfuse::hstu {

struct SpareRows {
  int sequences = 0;
  Integers seq_offsets = {}, seq_lengths = {}, num_targets = {};

  // For the rare row that is not finite. Any values are safe.
  HF_HOST_DEVICE bool holds(std::int64_t row) const {
    if (!seq_offsets) return false;
    if (row < seq_offsets[0] || row >= seq_offsets[sequences]) return true;
    const int index = sequence_of(seq_offsets, sequences, row);
    const auto place = static_cast<std::uint64_t>(row) - seq_offsets[index];
    const auto length =
        seq_lengths ? static_cast<std::uint64_t>(seq_lengths[index])
                    : static_cast<std::uint64_t>(seq_offsets[index + 1]) - seq_offsets[index];
    return place + (num_targets ? num_targets[index] : 0) >= length;
  }
};

}  // namespace hyperfuse::hstu
