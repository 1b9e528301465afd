// The argument tables of mHC's operators. core/argument_table.hpp explains them.
#pragma once

#include "core/argument_table.hpp"
#include "core/check.hpp"
#include "hyperfuse/mhc.hpp"
#include "mhc/params.hpp"

namespace hyperfuse::mhc {

using table::emplaced, table::make_operator, table::optional_tensor, table::request, table::Setting,
    table::Tensor;

inline constexpr auto check_iters = check_between<1, kMaxSinkhornIters>;
inline constexpr auto any_flag = [](std::string_view /*name*/, bool value) { return value; };

inline constexpr auto kEpsAfterSoftmax = Setting{"eps_after_softmax", HF_MEMBER(eps_after_softmax),
                                                 HF_MEMBER(eps_after_softmax), any_flag}
                                             .with({.has_default = true});

inline constexpr std::tuple kPreArguments{
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"fn", HF_MEMBER(fn)},
    Tensor{"scale", HF_MEMBER(scale)},
    Tensor{"base", HF_MEMBER(base)},
    optional_tensor("h", HF_OPTIONAL_MEMBER(previous, h)),
    optional_tensor("post", HF_OPTIONAL_MEMBER(previous, post)),
    optional_tensor("comb", HF_OPTIONAL_MEMBER(previous, comb)),
    optional_tensor("gate", HF_OPTIONAL_MEMBER(shift, gate)),
    optional_tensor("out_norm_weight", HF_MEMBER(out_norm_weight)),
    Setting{"sinkhorn_iters", HF_MEMBER(sinkhorn_iters), HF_MEMBER(sinkhorn_iters), check_iters},
    Setting{"eps", HF_MEMBER(eps), HF_MEMBER(eps), check_epsilon},
    Setting{"norm_eps", HF_MEMBER(norm_eps), HF_MEMBER(norm_eps), check_epsilon},
    Setting{"post_mult", HF_MEMBER(post_mult), HF_MEMBER(post_mult), check_finite},
    Setting{"out_norm_eps", HF_MEMBER(out_norm_eps), HF_MEMBER(out_norm_eps), check_epsilon},
    Setting{"mix_streams", HF_MEMBER(mix_streams)}.with({.has_default = true}),
    Setting{"post_eps", HF_MEMBER(post_eps), HF_MEMBER(post_eps), check_epsilon}.with(
        {.has_default = true}),
    kEpsAfterSoftmax,
    Setting{"norm_eps_inside_sqrt", HF_MEMBER(norm_eps_inside_sqrt),
            HF_MEMBER(norm_eps_inside_sqrt), any_flag}
        .with({.has_default = true}),
};

constexpr auto pre_results(bool saves) {
  return std::tuple{Tensor{"y", HF_MEMBER(y)},
                    Tensor{"post", HF_MEMBER(post)},
                    Tensor{"comb", HF_MEMBER(comb)},
                    optional_tensor("x_new", HF_OPTIONAL_MEMBER(previous, x_new)),
                    optional_tensor("next_gate", HF_OPTIONAL_MEMBER(shift, next_gate)),
                    Tensor{"saved", HF_MEMBER(saved), {.optional = true, .requested = saves}}};
}

inline constexpr auto kPre = make_operator<PreArgs>("mhc_pre", kPreArguments, pre_results(true));

inline constexpr auto kPreInference =
    make_operator<PreArgs>("mhc_pre_inference", kPreArguments, pre_results(false));

// `wants_fn` is not a bool, because DTensor remembers a call's settings only from the first
// integer.
inline constexpr auto kPreBackward = make_operator<PreBackwardArgs>(
    "mhc_pre_backward",
    std::tuple{Tensor{"grad_y", HF_MEMBER(grad_y)}, Tensor{"grad_post", HF_MEMBER(grad_post)},
               Tensor{"grad_comb", HF_MEMBER(grad_comb)},
               optional_tensor("grad_x_new", HF_MEMBER(grad_x_new)),
               optional_tensor("grad_next_gate", HF_MEMBER(grad_next_gate)),
               Tensor{"saved", HF_MEMBER(saved)},
               request<std::int64_t>("wants_fn", HF_MEMBER(grad_fn)), kPreArguments},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)}, optional_tensor("grad_fn", HF_MEMBER(grad_fn)),
               Tensor{"grad_scale", HF_MEMBER(grad_scale)},
               Tensor{"grad_base", HF_MEMBER(grad_base)},
               optional_tensor("grad_h", HF_MEMBER(grad_h)),
               optional_tensor("grad_post", HF_MEMBER(grad_previous_post)),
               optional_tensor("grad_comb", HF_MEMBER(grad_previous_comb)),
               optional_tensor("grad_gate", HF_MEMBER(grad_gate)),
               optional_tensor("grad_out_norm_weight", HF_MEMBER(grad_out_norm_weight))});

inline constexpr std::tuple kHeadArguments{
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"fn", HF_MEMBER(fn)},
    Tensor{"scale", HF_MEMBER(scale)},
    Tensor{"base", HF_MEMBER(base)},
    Setting{"eps", HF_MEMBER(eps), HF_MEMBER(eps), check_epsilon},
    Setting{"norm_eps", HF_MEMBER(norm_eps), HF_MEMBER(norm_eps), check_epsilon},
};

inline constexpr auto kHead = make_operator<HeadArgs>(
    "mhc_head", kHeadArguments,
    std::tuple{Tensor{"y", HF_MEMBER(y)}, Tensor{"saved", HF_MEMBER(saved), {.requested = true}}});

inline constexpr auto kHeadBackward = make_operator<HeadBackwardArgs>(
    "mhc_head_backward",
    std::tuple{Tensor{"grad_y", HF_MEMBER(grad_y)}, Tensor{"saved", HF_MEMBER(saved)},
               kHeadArguments},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)},
               Tensor{"grad_fn", HF_MEMBER(grad_fn), {.requested = true}},
               Tensor{"grad_scale", HF_MEMBER(grad_scale)},
               Tensor{"grad_base", HF_MEMBER(grad_base)}});

inline constexpr std::tuple kPostArguments{
    Tensor{"h", HF_MEMBER(h)},
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"post", HF_MEMBER(post)},
    Tensor{"comb", HF_MEMBER(comb)},
};

inline constexpr auto kPost = make_operator<PostArgs>(
    "mhc_post", kPostArguments, std::tuple{Tensor{"x_new", HF_MEMBER(x_new)}});

inline constexpr auto kPostBackward = make_operator<PostBackwardArgs>(
    "mhc_post_backward", std::tuple{Tensor{"grad", HF_MEMBER(grad_x_new)}, kPostArguments},
    std::tuple{Tensor{"grad_h", HF_MEMBER(grad_h)}, Tensor{"grad_x", HF_MEMBER(grad_x)},
               Tensor{"grad_post", HF_MEMBER(grad_post)},
               Tensor{"grad_comb", HF_MEMBER(grad_comb)}});

inline constexpr std::tuple kCollapseArguments{
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"gate", HF_MEMBER(gate)},
};

inline constexpr auto kCollapse = make_operator<CollapseArgs>(
    "mhc_collapse", kCollapseArguments, std::tuple{Tensor{"y", HF_MEMBER(y)}});

inline constexpr auto kCollapseBackward = make_operator<CollapseBackwardArgs>(
    "mhc_collapse_backward", std::tuple{Tensor{"grad", HF_MEMBER(grad_y)}, kCollapseArguments},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)}, Tensor{"grad_gate", HF_MEMBER(grad_gate)}});

inline constexpr std::tuple kDistributeArguments{
    Tensor{"h", HF_MEMBER(h)},
    Tensor{"post", HF_MEMBER(post)},
};

inline constexpr auto kDistribute = make_operator<DistributeArgs>(
    "mhc_distribute", kDistributeArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kDistributeBackward = make_operator<DistributeBackwardArgs>(
    "mhc_distribute_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_out)}, kDistributeArguments},
    std::tuple{Tensor{"grad_h", HF_MEMBER(grad_h)}, Tensor{"grad_post", HF_MEMBER(grad_post)}});

inline constexpr std::tuple kBroadcastArguments{
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"weights", HF_MEMBER(weights)},
};

inline constexpr auto kBroadcast = make_operator<BroadcastArgs>(
    "mhc_broadcast", kBroadcastArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kBroadcastBackward = make_operator<BroadcastBackwardArgs>(
    "mhc_broadcast_backward", std::tuple{Tensor{"grad", HF_MEMBER(grad_out)}, kBroadcastArguments},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)},
               Tensor{"grad_weights", HF_MEMBER(grad_weights)}});

inline constexpr std::tuple kSinkhornArguments{
    Tensor{"logits", HF_MEMBER(logits)},
    Setting{"iters", HF_MEMBER(iters), HF_MEMBER(iters), check_iters},
    Setting{"eps", HF_MEMBER(eps), HF_MEMBER(eps), check_epsilon},
    kEpsAfterSoftmax,
};

inline constexpr auto kSinkhorn = make_operator<SinkhornArgs>(
    "mhc_sinkhorn", kSinkhornArguments, std::tuple{Tensor{"comb", HF_MEMBER(comb)}});

inline constexpr auto kSinkhornBackward = make_operator<SinkhornBackwardArgs>(
    "mhc_sinkhorn_backward", std::tuple{Tensor{"grad", HF_MEMBER(grad_comb)}, kSinkhornArguments},
    std::tuple{Tensor{"grad_logits", HF_MEMBER(grad_logits)}});

inline constexpr auto kOperators =
    std::tie(kPre, kPreInference, kPreBackward, kHead, kHeadBackward, kPost, kPostBackward,
             kCollapse, kCollapseBackward, kDistribute, kDistributeBackward, kBroadcast,
             kBroadcastBackward, kSinkhorn, kSinkhornBackward);

}  // namespace hyperfuse::mhc
