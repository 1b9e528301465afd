// The argument tables of `post` and its backward.
#pragma once

#include "mhc/common/tensors.hpp"
#include "mhc/post/params.hpp"

namespace hyperfuse::mhc {

inline constexpr std::tuple kPostArguments{HF_TENSOR(h), HF_TENSOR(x), HF_TENSOR(post),
                                           HF_TENSOR(comb)};

inline constexpr auto kPost =
    make_operator<PostArgs>("mhc_post", kPostArguments, std::tuple{HF_TENSOR(x_new)});

inline constexpr auto kPostBackward = make_operator<PostBackwardArgs>(
    "mhc_post_backward",
    std::tuple{Tensor{"grad", HF_MEMBER(grad_x_new)}, of_forward(kPostArguments)},
    std::tuple{HF_TENSOR(grad_h), HF_TENSOR(grad_x), HF_TENSOR(grad_post), HF_TENSOR(grad_comb)});

void plan(const PostArgs& args, Call& call);
void plan(const PostBackwardArgs& args, Call& call);

// Checks the inputs of `post`, for `pre` too.
PostParams post_params_of(const Tensors& tensors, InputPtr x, const Input& h, const Input& post,
                          const Input& comb);

}  // namespace hyperfuse::mhc
