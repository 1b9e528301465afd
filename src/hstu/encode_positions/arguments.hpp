// The argument tables of `encode_positions` and its backward.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/hstu_positions.hpp"

namespace hyperfuse::hstu {

// All but x.
inline constexpr std::tuple kEncoderArguments{HF_TENSOR(seq_offsets),
                                              HF_TENSOR(position_weights),
                                              HF_OPTIONAL(num_targets),
                                              HF_OPTIONAL(time_weights),
                                              HF_OPTIONAL(timestamps),
                                              HF_OPTIONAL(query_times),
                                              HF_OPTIONAL(start),
                                              HF_OPTIONAL(seed),
                                              HF_SETTING(alpha),
                                              HF_SETTING(interleave_targets),
                                              HF_SETTING(contextual_seq_len).with(kSymbolic),
                                              HF_SETTING(time_unit),
                                              HF_SETTING(time_bucket),
                                              HF_SETTING(dropout)};

inline constexpr auto kEncodePositions = make_operator<EncodePositionsArgs>(
    "hstu_encode_positions", std::tuple{HF_TENSOR(x), kEncoderArguments},
    std::tuple{HF_TENSOR(out)});

inline constexpr auto kEncodePositionsBackward = make_operator<EncodePositionsBackwardArgs>(
    "hstu_encode_positions_backward",
    std::tuple{
        HF_TENSOR(grad_out), request<bool>("wants_position", HF_MEMBER(grad_position_weights)),
        request<bool>("wants_time", HF_MEMBER(grad_time_weights)), of_forward(kEncoderArguments)},
    std::tuple{HF_TENSOR(grad_x), HF_OPTIONAL(grad_position_weights),
               HF_OPTIONAL(grad_time_weights)});

void plan(const EncodePositionsArgs& args, Call& call);
void plan(const EncodePositionsBackwardArgs& args, Call& call);

}  // namespace hyperfuse::hstu
