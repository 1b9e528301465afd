// The argument tables of `pre`, `head` and their backwards.
#pragma once

#include "mhc/common/tensors.hpp"

namespace hyperfuse::mhc {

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
            HF_MEMBER(norm_eps_inside_sqrt), check_bool}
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
               request<std::int64_t>("wants_fn", HF_MEMBER(grad_fn)), of_forward(kPreArguments)},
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
               of_forward(kHeadArguments)},
    std::tuple{Tensor{"grad_x", HF_MEMBER(grad_x)},
               Tensor{"grad_fn", HF_MEMBER(grad_fn), {.requested = true}},
               Tensor{"grad_scale", HF_MEMBER(grad_scale)},
               Tensor{"grad_base", HF_MEMBER(grad_base)}});

void plan(const PreArgs& args, Call& call);
void plan(const PreBackwardArgs& args, Call& call);
void plan(const HeadArgs& args, Call& call);
void plan(const HeadBackwardArgs& args, Call& call);

}  // namespace hyperfuse::mhc
