// Checks and dispatch of `post` and its gradient.
#include "mhc/post/arguments.hpp"

namespace hyperfuse::mhc {
namespace {

PostParams post_inputs(const PostArgs& args, const Tensors& tensors, Call& call) {
  return post_params_of(tensors, call.contiguous(args.x, args.x.dtype), args.h, args.post,
                        args.comb);
}

}  // namespace

void plan(const PostArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.x, call);
  PostParams params = post_inputs(args, tensors, call);
  params.x_new = tensors.output("x_new", args.x_new, Kind::streams);
  if (params.tokens > 0) choose_and_dispatch("post", params, params.dtype, call);
}

void plan(const PostBackwardArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.forward.x, call);
  const PostBackwardParams backward{
      .forward = post_inputs(args.forward, tensors, call),
      .grad_x_new = tensors.input("grad_x_new", args.grad_x_new, Kind::streams),
      .grad_h = tensors.output("grad_h", args.grad_h, Kind::row),
      .grad_x = tensors.output("grad_x", args.grad_x, Kind::streams),
      .grad_post = tensors.output("grad_post", args.grad_post, Kind::gate),
      .grad_comb = tensors.output("grad_comb", args.grad_comb, comb_kind(args.forward.comb))};
  if (backward.forward.tokens > 0)
    choose_and_dispatch("post_backward", backward, backward.forward.dtype, call);
}

PostParams post_params_of(const Tensors& tensors, InputPtr x, const Input& h, const Input& post,
                          const Input& comb) {
  PostParams params{tensors.shape(), tensors.input("h", h, Kind::row), x,
                    tensors.input("post", post, Kind::gate),
                    tensors.input("comb", comb, comb_kind(comb))};
  if (comb_kind(comb) == Kind::identity) params.comb = {};
  return params;
}

}  // namespace hyperfuse::mhc
