// Checks and dispatch of `post` and its gradient.
#include "mhc/backends.hpp"
#include "mhc/plan/tensors.hpp"
#include "operators.hpp"

namespace hyperfuse::mhc {
namespace {

Mix post_inputs(const PostArgs& args, const Arguments& arguments, Call& call) {
  return mix_inputs(arguments, call.dense(args.x, args.x.dtype), args.h, args.post, args.comb);
}

}  // namespace

void plan(const PostArgs& args, Call& call) {
  const auto arguments = Arguments::of_streams(args.x, call);
  Mix mix = post_inputs(args, arguments, call);
  mix.x_new = arguments.output("x_new", args.x_new, Kind::streams);
  if (mix.tokens > 0) run_portably(mix, mix.dtype, call);
}

void plan(const PostBackwardArgs& args, Call& call) {
  const auto arguments = Arguments::of_streams(args.forward.x, call);
  const MixBackward backward{
      .mix = post_inputs(args.forward, arguments, call),
      .grad_x_new = arguments.input("grad_x_new", args.grad_x_new, Kind::streams),
      .grad_h = arguments.output("grad_h", args.grad_h, Kind::row),
      .grad_x = arguments.output("grad_x", args.grad_x, Kind::streams),
      .grad_post = arguments.output("grad_post", args.grad_post, Kind::gate),
      .grad_comb = arguments.output("grad_comb", args.grad_comb, Kind::matrix)};
  if (backward.mix.tokens > 0) run_portably(backward, backward.mix.dtype, call);
}

}  // namespace hyperfuse::mhc
