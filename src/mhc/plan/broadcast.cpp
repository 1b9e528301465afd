// Checks and dispatch of `collapse`, `distribute`, `broadcast` and their gradients.
#include "core/check.hpp"
#include "mhc/backends.hpp"
#include "mhc/plan/tensors.hpp"
#include "operators.hpp"

namespace hyperfuse::mhc {
namespace {

void run(const Fan& fan, Call& call) {
  if (fan.tokens > 0 && fan.width > 0) run_portably(fan, fan.one_dtype, call);
}

Fan collapse_inputs(const CollapseArgs& args, const Arguments& arguments, Call& call) {
  const auto [dtype, tokens, streams, width] = arguments.extent();
  return {.one_dtype = dtype,
          .many_dtype = dtype,
          .tokens = tokens,
          .count = streams,
          .width = width,
          .weights = arguments.input("gate", args.gate, Kind::gate),
          .many = call.dense(args.x, dtype)};
}

Fan distribute_inputs(const DistributeArgs& args, const Arguments& arguments, Call& call) {
  const auto [dtype, tokens, streams, width] = arguments.extent();
  return {.one_dtype = dtype,
          .many_dtype = arguments.real(),
          .tokens = tokens,
          .count = streams,
          .width = width,
          .weights = arguments.input("post", args.post, Kind::gate),
          .one = call.dense(args.h, dtype)};
}

// Each of the B items is a token of width S d.
Fan broadcast_inputs(const BroadcastArgs& args, Call& call) {
  const Input& x = args.x;
  const Shape& weights = args.weights.sizes;
  const DType real = coefficient_dtype(x.dtype);
  Check("x", x, x.device).floating().shape_if(x.sizes.size() == 3, "[B, S, d]");
  Check("weights", args.weights, x.device)
      .widens_to(real)
      .shape_if(weights.size() == 1 && weights[0] >= 1, "[N] with N at least 1");
  call.run_on(x.device);
  return {.one_dtype = x.dtype,
          .many_dtype = x.dtype,
          .tokens = x.sizes[0],
          .count = weights[0],
          .width = x.sizes[1] * x.sizes[2],
          .weights = call.dense(args.weights, real),
          .shared_weights = true,
          .one = call.dense(x, x.dtype)};
}

constexpr std::string_view kBroadcastAxes = "[B N, S, d]";

Shape broadcast_sizes(const BroadcastArgs& args) {
  const Shape& x = args.x.sizes;
  return {x[0] * args.weights.sizes[0], x[1], x[2]};
}

}  // namespace

void plan(const CollapseArgs& args, Call& call) {
  const auto arguments = Arguments::of_streams(args.x, call);
  Fan fan = collapse_inputs(args, arguments, call);
  fan.sum = arguments.output("y", args.y, Kind::row);
  run(fan, call);
}

void plan(const CollapseBackwardArgs& args, Call& call) {
  const auto arguments = Arguments::of_streams(args.forward.x, call);
  Fan fan = collapse_inputs(args.forward, arguments, call);
  fan.one = arguments.input("grad_y", args.grad_y, Kind::row);
  fan.copies = arguments.output("grad_x", args.grad_x, Kind::streams);
  fan.dots = arguments.output("grad_gate", args.grad_gate, Kind::gate);
  run(fan, call);
}

void plan(const DistributeArgs& args, Call& call) {
  const auto arguments = Arguments::of_row(args.h, args.post, call);
  Fan fan = distribute_inputs(args, arguments, call);
  fan.copies = arguments.output("out", args.out, Kind::wide_streams);
  run(fan, call);
}

void plan(const DistributeBackwardArgs& args, Call& call) {
  const auto arguments = Arguments::of_row(args.forward.h, args.forward.post, call);
  Fan fan = distribute_inputs(args.forward, arguments, call);
  fan.many = arguments.input("grad_out", args.grad_out, Kind::wide_streams);
  fan.sum = arguments.output("grad_h", args.grad_h, Kind::row);
  fan.dots = arguments.output("grad_post", args.grad_post, Kind::gate);
  run(fan, call);
}

void plan(const BroadcastArgs& args, Call& call) {
  Fan fan = broadcast_inputs(args, call);
  fan.copies = call.output("out", args.out, fan.many_dtype, kBroadcastAxes, broadcast_sizes(args));
  run(fan, call);
}

void plan(const BroadcastBackwardArgs& args, Call& call) {
  Fan fan = broadcast_inputs(args.forward, call);
  const DType dtype = fan.one_dtype;
  const DType real = coefficient_dtype(dtype);
  Check("grad_out", args.grad_out, call.device())
      .dtype({dtype})
      .shape(kBroadcastAxes, broadcast_sizes(args.forward));
  fan.many = call.dense(args.grad_out, dtype);
  fan.sum = call.output("grad_x", args.grad_x, dtype, "[B, S, d]", args.forward.x.sizes);
  fan.dots = call.output("grad_weights", args.grad_weights, real, "[N]", {fan.count});
  if (fan.tokens == 0 || fan.width == 0) call.enqueue_zeros(fan.dots, fan.count, real);
  run(fan, call);
}

}  // namespace hyperfuse::mhc
