// The argument table of `lengths_to_offsets`.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/jagged.hpp"

namespace hyperfuse::jagged {

inline constexpr auto kLengthsToOffsets = make_operator<LengthsToOffsetsArgs>(
    "jagged_lengths_to_offsets", std::tuple{HF_TENSOR(lengths)}, std::tuple{HF_TENSOR(offsets)});

void plan(const LengthsToOffsetsArgs& args, Call& call);

}  // namespace hyperfuse::jagged
