// The position and time encoder in front of a ranking model's layers. docs/ranking.md has the
// formulas.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` and `choose_kernel` run nothing, and read only the inputs' descriptions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/backend.hpp"
#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMaxEncodedWidth = 4096;

enum class TimeBucket : std::uint8_t { sqrt, log };

// The two tables have one type, which need not be that of `x`. Counts are int32 or int64, and times
// may also be float32 or float64.
struct EncodePositionsArgs {
  Input x = {};                                     // [total, dim]
  Input seq_offsets = {};                           // [B + 1]
  Input position_weights = {};                      // [P, dim]
  std::optional<Input> num_targets = std::nullopt;  // [B]
  Output out = {};                                  // [total, dim]
  double alpha = 1;
  bool interleave_targets = false;  // Each target has two rows.
  // With a table of times, positions count back from the history's end.
  std::optional<Input> time_weights = std::nullopt;  // [K + 1, dim]
  std::optional<Input> timestamps = std::nullopt;    // [total]
  std::optional<Input> query_times = std::nullopt;   // [B]; by default each sequence's last time
  std::int64_t contextual_seq_len = 0;
  double time_unit = 60;
  TimeBucket time_bucket = TimeBucket::sqrt;
  // Without one, they count forward from this.
  std::optional<Input> start = std::nullopt;  // [B]
  std::optional<Input> seed = std::nullopt;   // [1], int64; dropout needs it
  double dropout = 0;                         // Rounded to a multiple of 2^-16.
};

struct EncodePositionsBackwardArgs {
  EncodePositionsArgs forward = {};  // Its `x` and `out` are not used, nor the tables' values.
  Input grad_out = {};
  Output grad_x = {};
  std::optional<Output> grad_position_weights = std::nullopt;
  std::optional<Output> grad_time_weights = std::nullopt;
};

// out = dropout(alpha x + position_weights[the row's position] + time_weights[its bucket])
void encode_positions(const EncodePositionsArgs& args, const Context& context);
std::size_t workspace_bytes(const EncodePositionsArgs& args);
KernelChoice choose_kernel(const EncodePositionsArgs& args);

void encode_positions_backward(const EncodePositionsBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const EncodePositionsBackwardArgs& args);
KernelChoice choose_kernel(const EncodePositionsBackwardArgs& args);

}  // namespace hyperfuse::hstu
