// Where a batch's targets are, for a last layer that computes only those rows.
#pragma once

#include "core/argument_table.hpp"

namespace hyperfuse::hstu {

struct TargetRowsArgs {
  Input seq_offsets = {};                           // [B + 1]
  std::optional<Input> seq_lengths = std::nullopt;  // [B]
  Input num_targets = {};                           // [B]
  Input target_ends = {};                           // [B]: their running sums
  std::int64_t total = 0;                           // The rows of x.
  std::int64_t targets_only = 0;                    // The sum of `num_targets`.
  Output q_offsets = {};                            // [B + 1], int64
  Output rows = {};                                 // [targets_only], int64; -1 after a bad value
};

inline constexpr auto kTargetRows = make_operator<TargetRowsArgs>(
    "hstu_target_rows",
    std::tuple{HF_TENSOR(seq_offsets), HF_OPTIONAL(seq_lengths), HF_TENSOR(num_targets),
               HF_TENSOR(target_ends), HF_SETTING(total).with(kSymbolic),
               HF_SETTING(targets_only).with(kSymbolic)},
    std::tuple{HF_TENSOR(q_offsets), HF_TENSOR(rows)});

// A step of that layer: to[i] = from[rows[i]], or with `adds`, to[rows[i]] += from[i]. The rows
// differ from each other. One that is out of range reads as NaN, and takes nothing.
struct MoveRows {
  Input rows, from;
  Output to;  // Contiguous.
  bool adds = false;
};

void plan(const TargetRowsArgs& args, Call& call);
void plan(const MoveRows& args, Call& call);

}  // namespace hyperfuse::hstu
