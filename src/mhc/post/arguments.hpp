// The argument tables of `post` and its backward.
#pragma once

#include "mhc/common/tensors.hpp"
#include "mhc/post/params.hpp"

namespace hyperfuse::mhc {

inline constexpr std::tuple kPostArguments{
    Tensor{"h", HF_MEMBER(h)},
    Tensor{"x", HF_MEMBER(x)},
    Tensor{"post", HF_MEMBER(post)},
    Tensor{"comb", HF_MEMBER(comb)},
};

inline constexpr auto kPost = make_operator<PostArgs>(
    "mhc_post", kPostArguments, std::tuple{Tensor{"x_new", HF_MEMBER(x_new)}});

inline constexpr auto kPostBackward = make_operator<PostBackwardArgs>(
    "mhc_post_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_x_new)}, of_forward(kPostArguments)},
    std::tuple{Tensor{"grad_h", HF_MEMBER(grad_h)}, Tensor{"grad_x", HF_MEMBER(grad_x)},
               Tensor{"grad_post", HF_MEMBER(grad_post)},
               Tensor{"grad_comb", HF_MEMBER(grad_comb)}});

void plan(const PostArgs& args, Call& call);
void plan(const PostBackwardArgs& args, Call& call);

// Checks the inputs of `post`, for `pre` too.
PostParams post_params_of(const Tensors& tensors, InputPtr x, const Input& h, const Input& post,
                          const Input& comb);

}  // namespace hyperfuse::mhc
