// The argument tables of `sinkhorn` and its backward.
#pragma once

#include "mhc/common/tensors.hpp"

namespace hyperfuse::mhc {

inline constexpr std::tuple kSinkhornArguments{
    Tensor{"logits", HF_MEMBER(logits)},
    Setting{"iters", HF_MEMBER(iters), HF_MEMBER(iters), check_iters},
    Setting{"eps", HF_MEMBER(eps), HF_MEMBER(eps), check_epsilon},
    kEpsAfterSoftmax,
};

inline constexpr auto kSinkhorn = make_operator<SinkhornArgs>(
    "mhc_sinkhorn", kSinkhornArguments, std::tuple{Tensor{"comb", HF_MEMBER(comb)}});

inline constexpr auto kSinkhornBackward = make_operator<SinkhornBackwardArgs>(
    "mhc_sinkhorn_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_comb)}, of_forward(kSinkhornArguments)},
    std::tuple{Tensor{"grad_logits", HF_MEMBER(grad_logits)}});

void plan(const SinkhornArgs& args, Call& call);
void plan(const SinkhornBackwardArgs& args, Call& call);

}  // namespace hyperfuse::mhc
