// The argument tables of `collapse`, `distribute`, `broadcast` and their backwards.
#pragma once

#include "mhc/common/tensors.hpp"

namespace hyperfuse::mhc {

inline constexpr std::tuple kCollapseArguments{HF_TENSOR(x), HF_TENSOR(gate)};

inline constexpr auto kCollapse =
    make_operator<CollapseArgs>("mhc_collapse", kCollapseArguments, std::tuple{HF_TENSOR(y)});

inline constexpr auto kCollapseBackward = make_operator<CollapseBackwardArgs>(
    "mhc_collapse_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_y)}, of_forward(kCollapseArguments)},
    std::tuple{HF_TENSOR(grad_x), HF_TENSOR(grad_gate)});

inline constexpr std::tuple kDistributeArguments{HF_TENSOR(h), HF_TENSOR(post)};

inline constexpr auto kDistribute = make_operator<DistributeArgs>(
    "mhc_distribute", kDistributeArguments, std::tuple{HF_TENSOR(out)});

inline constexpr auto kDistributeBackward = make_operator<DistributeBackwardArgs>(
    "mhc_distribute_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_out)}, of_forward(kDistributeArguments)},
    std::tuple{HF_TENSOR(grad_h), HF_TENSOR(grad_post)});

inline constexpr std::tuple kBroadcastArguments{HF_TENSOR(x), HF_TENSOR(weights)};

inline constexpr auto kBroadcast =
    make_operator<BroadcastArgs>("mhc_broadcast", kBroadcastArguments, std::tuple{HF_TENSOR(out)});

inline constexpr auto kBroadcastBackward = make_operator<BroadcastBackwardArgs>(
    "mhc_broadcast_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_out)}, of_forward(kBroadcastArguments)},
    std::tuple{HF_TENSOR(grad_x), HF_TENSOR(grad_weights)});

void plan(const CollapseArgs& args, Call& call);
void plan(const CollapseBackwardArgs& args, Call& call);
void plan(const DistributeArgs& args, Call& call);
void plan(const DistributeBackwardArgs& args, Call& call);
void plan(const BroadcastArgs& args, Call& call);
void plan(const BroadcastBackwardArgs& args, Call& call);

}  // namespace hyperfuse::mhc
