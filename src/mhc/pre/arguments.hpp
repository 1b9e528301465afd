// The argument tables of `pre`, `head`, `collapse` with the norm, and their backwards.
#pragma once

#include "mhc/common/tensors.hpp"

namespace hyperfuse::mhc {

inline constexpr auto kNormEpsInsideSqrt =
    HF_CHECKED(norm_eps_inside_sqrt, check_bool).with(kAdded);

inline constexpr std::tuple kPreArguments{
    HF_TENSOR(x),
    HF_TENSOR(fn),
    HF_TENSOR(scale),
    HF_TENSOR(base),
    optional_tensor("h", HF_OPTIONAL_MEMBER(previous, h)),
    optional_tensor("post", HF_OPTIONAL_MEMBER(previous, post)),
    optional_tensor("comb", HF_OPTIONAL_MEMBER(previous, comb)),
    optional_tensor("gate", HF_OPTIONAL_MEMBER(shift, gate)),
    HF_OPTIONAL(out_norm_weight),
    HF_CHECKED(sinkhorn_iters, check_iters),
    HF_CHECKED(eps, check_epsilon),
    HF_CHECKED(norm_eps, check_epsilon),
    HF_CHECKED(post_mult, check_finite),
    HF_CHECKED(out_norm_eps, check_epsilon),
    HF_SETTING(mix_streams).with(kAdded),
    HF_CHECKED(post_eps, check_epsilon).with(kAdded),
    kEpsAfterSoftmax,
    kNormEpsInsideSqrt};

constexpr auto pre_results(bool saves) {
  return std::tuple{HF_TENSOR(y),
                    HF_TENSOR(post),
                    HF_TENSOR(comb),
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
    std::tuple{HF_TENSOR(grad_y), HF_TENSOR(grad_post), HF_TENSOR(grad_comb),
               HF_OPTIONAL(grad_x_new), HF_OPTIONAL(grad_next_gate), HF_TENSOR(saved),
               request<std::int64_t>("wants_fn", HF_MEMBER(grad_fn)), of_forward(kPreArguments)},
    std::tuple{HF_TENSOR(grad_x), HF_OPTIONAL(grad_fn), HF_TENSOR(grad_scale), HF_TENSOR(grad_base),
               HF_OPTIONAL(grad_h), optional_tensor("grad_post", HF_MEMBER(grad_previous_post)),
               optional_tensor("grad_comb", HF_MEMBER(grad_previous_comb)), HF_OPTIONAL(grad_gate),
               HF_OPTIONAL(grad_out_norm_weight)});

inline constexpr std::tuple kHeadArguments{HF_TENSOR(x),
                                           HF_TENSOR(fn),
                                           HF_TENSOR(scale),
                                           HF_TENSOR(base),
                                           HF_CHECKED(eps, check_epsilon),
                                           HF_CHECKED(norm_eps, check_epsilon),
                                           kNormEpsInsideSqrt};

inline constexpr std::tuple kYAndSaved{HF_TENSOR(y),
                                       Tensor{"saved", HF_MEMBER(saved), {.requested = true}}};

inline constexpr std::tuple kHeadGradients{
    HF_TENSOR(grad_x), Tensor{"grad_fn", HF_MEMBER(grad_fn), {.requested = true}},
    HF_TENSOR(grad_scale), HF_TENSOR(grad_base)};

inline constexpr auto kHead = make_operator<HeadArgs>("mhc_head", kHeadArguments, kYAndSaved);

inline constexpr auto kHeadBackward = make_operator<HeadBackwardArgs>(
    "mhc_head_backward",
    std::tuple{HF_TENSOR(grad_y), HF_TENSOR(saved), of_forward(kHeadArguments)}, kHeadGradients);

// A stored schema cannot gain a result, so `head` and `collapse` have others for the output norm.
inline constexpr std::tuple kOutNormArguments{HF_TENSOR(out_norm_weight),
                                              HF_CHECKED(out_norm_eps, check_epsilon)};

inline constexpr auto kHeadNormArguments = std::tuple_cat(kOutNormArguments, kHeadArguments);

inline constexpr auto kHeadNorm =
    make_operator<HeadArgs>("mhc_head_norm", kHeadNormArguments, kYAndSaved);

inline constexpr auto kHeadNormBackward = make_operator<HeadBackwardArgs>(
    "mhc_head_norm_backward",
    std::tuple{HF_TENSOR(grad_y), HF_TENSOR(saved), of_forward(kHeadNormArguments)},
    std::tuple{kHeadGradients, HF_TENSOR(grad_out_norm_weight)});

inline constexpr std::tuple kCollapseNormArguments{HF_TENSOR(x), HF_TENSOR(gate),
                                                   kOutNormArguments};

inline constexpr auto kCollapseNorm =
    make_operator<CollapseArgs>("mhc_collapse_norm", kCollapseNormArguments, kYAndSaved);

inline constexpr auto kCollapseNormBackward = make_operator<CollapseBackwardArgs>(
    "mhc_collapse_norm_backward",
    std::tuple{HF_TENSOR(grad_y), HF_TENSOR(saved), of_forward(kCollapseNormArguments)},
    std::tuple{HF_TENSOR(grad_x), HF_TENSOR(grad_gate), HF_TENSOR(grad_out_norm_weight)});

void plan(const PreArgs& args, Call& call);
void plan(const PreBackwardArgs& args, Call& call);
void plan(const HeadArgs& args, Call& call);
void plan(const HeadBackwardArgs& args, Call& call);
// `collapse` with the norm is a shifted `pre` whose `fn` has no rows.
void plan_with_norm(const CollapseArgs& args, Call& call);
void plan_with_norm(const CollapseBackwardArgs& args, Call& call);

}  // namespace hyperfuse::mhc
