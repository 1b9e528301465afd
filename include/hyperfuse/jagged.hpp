// Sequences packed end to end, and their padded form. docs/jagged.md describes them.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` and `choose_kernel` run nothing, and read only the inputs' descriptions.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/backend.hpp"
#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::jagged {

struct LengthsToOffsetsArgs {
  Input lengths = {};   // [B], int32 or int64
  Output offsets = {};  // [B + 1], of the same type
};

// Rows may have any type. Offsets are int32 or int64.
struct ToPaddedArgs {
  Input values = {};   // [total, ...]
  Input offsets = {};  // [B + 1]
  Output padded = {};  // [B, max_len, ...]
  std::int64_t max_len = 0;
  // One value, or the last axes of a row, in the values' type. By default the fill is zero.
  std::optional<Input> fill = std::nullopt;
};

struct FromPaddedArgs {
  Input padded = {};   // [B, max_len, ...]
  Input offsets = {};  // [B + 1]
  Output values = {};  // [total, ...]
  std::int64_t total = 0;
};

inline constexpr int kMaxParts = 8;

// Where one part's sequences are.
struct PartOffsets {
  std::optional<Input> offsets = std::nullopt;  // [B + 1]
  std::int64_t length = 0;                      // Without offsets, every sequence's rows.
};

// In these two, only the first `count` entries of each array are used.
struct ConcatArgs {
  std::int64_t count = 0;
  std::array<Input, kMaxParts> parts = {};  // [that part's total, ...]
  std::array<PartOffsets, kMaxParts> part_offsets = {};
  Output values = {};   // [total, ...]
  Output offsets = {};  // [B + 1]; int32 if there are offsets and all are, and otherwise int64
};

struct SplitArgs {
  std::int64_t count = 0;
  Input values = {};  // [the sum of `totals`, ...]
  std::array<PartOffsets, kMaxParts> part_offsets = {};
  std::array<std::int64_t, kMaxParts> totals = {};
  std::array<Output, kMaxParts> parts = {};  // [that part's total, ...]
};

void lengths_to_offsets(const LengthsToOffsetsArgs& args, const Context& context);
std::size_t workspace_bytes(const LengthsToOffsetsArgs& args);
KernelChoice choose_kernel(const LengthsToOffsetsArgs& args);

// Cuts longer sequences. Without `fill`, each of these two is the other's backward.
void to_padded(const ToPaddedArgs& args, const Context& context);
std::size_t workspace_bytes(const ToPaddedArgs& args);
KernelChoice choose_kernel(const ToPaddedArgs& args);

// Rows that `padded` does not have are zero.
void from_padded(const FromPaddedArgs& args, const Context& context);
std::size_t workspace_bytes(const FromPaddedArgs& args);
KernelChoice choose_kernel(const FromPaddedArgs& args);

// Each sequence is its rows of the first part, then of the second, and so on. Each of these two is
// the other's inverse and its backward.
void concat(const ConcatArgs& args, const Context& context);
std::size_t workspace_bytes(const ConcatArgs& args);
KernelChoice choose_kernel(const ConcatArgs& args);

void split(const SplitArgs& args, const Context& context);
std::size_t workspace_bytes(const SplitArgs& args);
KernelChoice choose_kernel(const SplitArgs& args);

}  // namespace hyperfuse::jagged
