// Checks and dispatch of `collapse`, `distribute`, `broadcast` and their gradients.
#include "core/check.hpp"
#include "mhc/broadcast/arguments.hpp"
#include "mhc/broadcast/params.hpp"
#include "mhc/pre/arguments.hpp"

namespace hyperfuse::mhc {
namespace {

void run(const BroadcastParams& params, Call& call) {
  if (params.tokens > 0 && params.width > 0)
    choose_and_dispatch("weighted_broadcast_reduce", params, params.row_dtype, call);
}

BroadcastParams collapse_inputs(const CollapseArgs& args, const Tensors& tensors, Call& call) {
  const auto [dtype, tokens, n, width] = tensors.shape();
  return {.row_dtype = dtype,
          .streams_dtype = dtype,
          .tokens = tokens,
          .count = n,
          .width = width,
          .weights = tensors.input("gate", args.gate, Kind::gate),
          .streams = call.contiguous(args.x, dtype)};
}

BroadcastParams distribute_inputs(const DistributeArgs& args, const Tensors& tensors, Call& call) {
  const auto [dtype, tokens, n, width] = tensors.shape();
  return {.row_dtype = dtype,
          .streams_dtype = tensors.real(),
          .tokens = tokens,
          .count = n,
          .width = width,
          .weights = tensors.input("post", args.post, Kind::gate),
          .row = call.contiguous(args.h, dtype)};
}

// Each of the B items is a token of width S d.
BroadcastParams broadcast_inputs(const BroadcastArgs& args, Call& call) {
  const Input& x = args.x;
  const Shape& weights = args.weights.sizes;
  const DType real = coefficient_dtype(x.dtype);
  Check("x", x, x.device).floating().shape_if(x.sizes.size() == 3, "[B, S, d]");
  Check("weights", args.weights, x.device)
      .widens_to(real)
      .shape_if(weights.size() == 1 && weights[0] >= 1, "[N] with N at least 1");
  call.run_on(x.device);
  return {.row_dtype = x.dtype,
          .streams_dtype = x.dtype,
          .tokens = x.sizes[0],
          .count = weights[0],
          .width = x.sizes[1] * x.sizes[2],
          .weights = call.contiguous(args.weights, real),
          .shared_weights = true,
          .row = call.contiguous(x, x.dtype)};
}

constexpr std::string_view kBroadcastAxes = "[B N, S, d]";

Shape broadcast_sizes(const BroadcastArgs& args) {
  const Shape& x = args.x.sizes;
  return {x[0] * args.weights.sizes[0], x[1], x[2]};
}

}  // namespace

void plan(const CollapseArgs& args, Call& call) {
  if (args.out_norm_weight) return plan_with_norm(args, call);
  if (args.saved) reject("saved", "none, since there is no `out_norm_weight`", "a tensor");
  const auto tensors = Tensors::of_streams(args.x, call);
  BroadcastParams params = collapse_inputs(args, tensors, call);
  params.sum = tensors.output("y", args.y, Kind::row);
  run(params, call);
}

void plan(const CollapseBackwardArgs& args, Call& call) {
  if (args.forward.out_norm_weight) return plan_with_norm(args, call);
  const auto tensors = Tensors::of_streams(args.forward.x, call);
  BroadcastParams params = collapse_inputs(args.forward, tensors, call);
  params.row = tensors.input("grad_y", args.grad_y, Kind::row);
  params.copies = tensors.output("grad_x", args.grad_x, Kind::streams);
  params.dots = tensors.output("grad_gate", args.grad_gate, Kind::gate);
  run(params, call);
}

void plan(const DistributeArgs& args, Call& call) {
  const auto tensors = Tensors::of_row(args.h, args.post, call);
  BroadcastParams params = distribute_inputs(args, tensors, call);
  params.copies = tensors.output("out", args.out, Kind::wide_streams);
  run(params, call);
}

void plan(const DistributeBackwardArgs& args, Call& call) {
  const auto tensors = Tensors::of_row(args.forward.h, args.forward.post, call);
  BroadcastParams params = distribute_inputs(args.forward, tensors, call);
  params.streams = tensors.input("grad_out", args.grad_out, Kind::wide_streams);
  params.sum = tensors.output("grad_h", args.grad_h, Kind::row);
  params.dots = tensors.output("grad_post", args.grad_post, Kind::gate);
  run(params, call);
}

void plan(const BroadcastArgs& args, Call& call) {
  BroadcastParams params = broadcast_inputs(args, call);
  params.copies =
      call.output("out", args.out, params.streams_dtype, kBroadcastAxes, broadcast_sizes(args));
  run(params, call);
}

void plan(const BroadcastBackwardArgs& args, Call& call) {
  BroadcastParams params = broadcast_inputs(args.forward, call);
  const DType dtype = params.row_dtype;
  const DType real = coefficient_dtype(dtype);
  Check("grad_out", args.grad_out, call.device())
      .dtype({dtype})
      .shape(kBroadcastAxes, broadcast_sizes(args.forward));
  params.streams = call.contiguous(args.grad_out, dtype);
  params.sum = call.output("grad_x", args.grad_x, dtype, "[B, S, d]", args.forward.x.sizes);
  params.dots = call.output("grad_weights", args.grad_weights, real, "[N]", {params.count});
  if (params.tokens == 0 || params.width == 0) call.enqueue_zeros(params.dots, params.count, real);
  run(params, call);
}

}  // namespace hyperfuse::mhc
