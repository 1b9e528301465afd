// The argument tables of `collapse`, `distribute`, `broadcast` and their backwards.
#pragma once

#include "mhc/common/tensors.hpp"

namespace hyperfuse::mhc {

inline constexpr std::tuple kCollapseArguments{
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"gate", HF_MEMBER(gate)},
};

inline constexpr auto kCollapse = make_operator<CollapseArgs>(
    "mhc_collapse", kCollapseArguments, std::tuple{Tensor{"y", HF_MEMBER(y)}});

inline constexpr auto kCollapseBackward = make_operator<CollapseBackwardArgs>(
    "mhc_collapse_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_y)}, of_forward(kCollapseArguments)},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)}, Tensor{"grad_gate", HF_MEMBER(grad_gate)}});

inline constexpr std::tuple kDistributeArguments{
    Tensor{"h", HF_MEMBER(h)},
    Tensor{"post", HF_MEMBER(post)},
};

inline constexpr auto kDistribute = make_operator<DistributeArgs>(
    "mhc_distribute", kDistributeArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kDistributeBackward = make_operator<DistributeBackwardArgs>(
    "mhc_distribute_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_out)}, of_forward(kDistributeArguments)},
    std::tuple{Tensor{"grad_h", HF_MEMBER(grad_h)}, Tensor{"grad_post", HF_MEMBER(grad_post)}});

inline constexpr std::tuple kBroadcastArguments{
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"weights", HF_MEMBER(weights)},
};

inline constexpr auto kBroadcast = make_operator<BroadcastArgs>(
    "mhc_broadcast", kBroadcastArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kBroadcastBackward = make_operator<BroadcastBackwardArgs>(
    "mhc_broadcast_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_out)}, of_forward(kBroadcastArguments)},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)},
               Tensor{"grad_weights", HF_MEMBER(grad_weights)}});

void plan(const CollapseArgs& args, Call& call);
void plan(const CollapseBackwardArgs& args, Call& call);
void plan(const DistributeArgs& args, Call& call);
void plan(const DistributeBackwardArgs& args, Call& call);
void plan(const BroadcastArgs& args, Call& call);
void plan(const BroadcastBackwardArgs& args, Call& call);

}  // namespace hyperfuse::mhc
