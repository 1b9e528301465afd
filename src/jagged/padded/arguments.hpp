// The argument tables of `to_padded` and `from_padded`.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/jagged.hpp"

namespace hyperfuse::jagged {

inline constexpr auto kToPadded =
    make_operator<ToPaddedArgs>("jagged_to_padded",
                                std::tuple{HF_TENSOR(values), HF_TENSOR(offsets),
                                           HF_SETTING(max_len).with(kSymbolic), HF_OPTIONAL(fill)},
                                std::tuple{HF_TENSOR(padded)});

inline constexpr auto kFromPadded = make_operator<FromPaddedArgs>(
    "jagged_from_padded",
    std::tuple{HF_TENSOR(padded), HF_TENSOR(offsets), HF_SETTING(total).with(kSymbolic)},
    std::tuple{HF_TENSOR(values)});

void plan(const ToPaddedArgs& args, Call& call);
void plan(const FromPaddedArgs& args, Call& call);

}  // namespace hyperfuse::jagged
