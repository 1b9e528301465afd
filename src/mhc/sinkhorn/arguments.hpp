// The argument tables of `sinkhorn` and its backward.
#pragma once

#include "mhc/common/tensors.hpp"

namespace hyperfuse::mhc {

inline constexpr std::tuple kSinkhornArguments{HF_TENSOR(logits), HF_CHECKED(iters, check_iters),
                                               HF_CHECKED(eps, check_epsilon), kEpsAfterSoftmax};

inline constexpr auto kSinkhorn =
    make_operator<SinkhornArgs>("mhc_sinkhorn", kSinkhornArguments, std::tuple{HF_TENSOR(comb)});

inline constexpr auto kSinkhornBackward = make_operator<SinkhornBackwardArgs>(
    "mhc_sinkhorn_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_comb)}, of_forward(kSinkhornArguments)},
    std::tuple{HF_TENSOR(grad_logits)});

void plan(const SinkhornArgs& args, Call& call);
void plan(const SinkhornBackwardArgs& args, Call& call);

}  // namespace hyperfuse::mhc
