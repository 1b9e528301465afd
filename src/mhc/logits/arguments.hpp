// The argument tables of `logits` and its backward.
#pragma once

#include "mhc/common/tensors.hpp"

namespace hyperfuse::mhc {

inline constexpr std::tuple kLogitsArguments{HF_TENSOR(x), HF_TENSOR(fn),
                                             HF_CHECKED(norm_eps, check_epsilon)};

inline constexpr auto kLogits = make_operator<LogitsArgs>(
    "mhc_logits", kLogitsArguments,
    std::tuple{HF_TENSOR(logits), Tensor{"saved", HF_MEMBER(saved), {.requested = true}}});

inline constexpr auto kLogitsBackward = make_operator<LogitsBackwardArgs>(
    "mhc_logits_backward",
    std::tuple{HF_TENSOR(grad_logits), HF_TENSOR(saved),
               request<std::int64_t>("wants_fn", HF_MEMBER(grad_fn)), of_forward(kLogitsArguments)},
    std::tuple{HF_TENSOR(grad_x), HF_OPTIONAL(grad_fn)});

void plan(const LogitsArgs& args, Call& call);
void plan(const LogitsBackwardArgs& args, Call& call);

}  // namespace hyperfuse::mhc
