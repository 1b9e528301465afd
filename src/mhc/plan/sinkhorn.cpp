// Checks and dispatch of `sinkhorn` and its gradient.
#include "core/check.hpp"
#include "mhc/backends.hpp"
#include "mhc/plan/tensors.hpp"
#include "operators.hpp"

namespace hyperfuse::mhc {
namespace {

Sinkhorn sinkhorn_inputs(const SinkhornArgs& args, const Arguments& arguments, Call& call) {
  check_range("iters", args.iters, 1, kMaxSinkhornIters);
  check_epsilon("eps", args.eps);
  return {.dtype = arguments.real(),
          .matrices = arguments.extent().tokens,
          .streams = arguments.extent().streams,
          .iters = static_cast<int>(args.iters),
          .eps = Scalar(args.eps),
          .logits = call.dense(args.logits, arguments.real())};
}

}  // namespace

void plan(const SinkhornArgs& args, Call& call) {
  const auto arguments = Arguments::of_matrices(args.logits, call);
  Sinkhorn problem = sinkhorn_inputs(args, arguments, call);
  problem.result = arguments.output("comb", args.comb, Kind::matrix);
  if (problem.matrices > 0) run_portably(problem, problem.dtype, call);
}

void plan(const SinkhornBackwardArgs& args, Call& call) {
  const auto arguments = Arguments::of_matrices(args.forward.logits, call);
  Sinkhorn problem = sinkhorn_inputs(args.forward, arguments, call);
  problem.grad_comb = arguments.input("grad_comb", args.grad_comb, Kind::matrix);
  problem.result = arguments.output("grad_logits", args.grad_logits, Kind::matrix);
  if (problem.matrices > 0) run_portably(problem, problem.dtype, call);
}

}  // namespace hyperfuse::mhc
