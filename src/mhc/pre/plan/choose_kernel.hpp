// Which kernel each form of `pre` gets, and `head`.
#pragma once

#include "core/choose_kernel.hpp"
#include "mhc/pre/params.hpp"

namespace hyperfuse::mhc {

enum class Forward : std::uint8_t { reference, simd, two_pass, post_then_two_pass, one_pass };
// `unfused` and `fused` are for any GPU, and the last for Hopper.
enum class Backward : std::uint8_t { reference, simd, unfused, fused, one_pass };

// `cluster_fits`: whether the GPU has room for a cluster of the sm90 kernel at this width.
Chosen<Forward> choose_pre_kernel(const ProblemShape& shape, bool with_post, BackendLimit limit,
                                  bool cluster_fits);

Chosen<Forward> choose_collapse_kernel(DType dtype, BackendLimit limit);

Chosen<Backward> choose_pre_backward_kernel(const PreParams& pre, BackendLimit limit);

// These choose a kernel and queue it. With `previous`, the x and grad_x of `backward` are its.
void run_forward(const PreParams& pre, const PostParams* previous, Call& call);
void run_backward(const PreBackwardParams& backward, const PostBackwardParams* previous,
                  Call& call);

}  // namespace hyperfuse::mhc
