// Checks and dispatch of `sinkhorn` and its gradient.
#include "mhc/sinkhorn/arguments.hpp"
#include "mhc/sinkhorn/params.hpp"

namespace hyperfuse::mhc {
namespace {

SinkhornParams sinkhorn_inputs(const SinkhornArgs& args, const Tensors& tensors, Call& call) {
  SinkhornParams problem{.dtype = tensors.real(),
                         .matrices = tensors.shape().tokens,
                         .streams = tensors.shape().streams,
                         .logits = call.contiguous(args.logits, tensors.real())};
  table::load_settings(kSinkhornArguments, args, problem);
  return problem;
}

}  // namespace

void plan(const SinkhornArgs& args, Call& call) {
  const auto tensors = Tensors::of_matrices(args.logits, call);
  SinkhornParams problem = sinkhorn_inputs(args, tensors, call);
  problem.result = tensors.output("comb", args.comb, Kind::matrix);
  if (problem.matrices > 0) choose_and_dispatch("sinkhorn", problem, problem.dtype, call);
}

void plan(const SinkhornBackwardArgs& args, Call& call) {
  const auto tensors = Tensors::of_matrices(args.forward.logits, call);
  SinkhornParams problem = sinkhorn_inputs(args.forward, tensors, call);
  problem.grad_comb = tensors.input("grad_comb", args.grad_comb, Kind::matrix);
  problem.result = tensors.output("grad_logits", args.grad_logits, Kind::matrix);
  if (problem.matrices > 0) choose_and_dispatch("sinkhorn_backward", problem, problem.dtype, call);
}

}  // namespace hyperfuse::mhc
