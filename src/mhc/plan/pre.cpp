// Checks and dispatch of every form of `pre`, of `head`, and of their gradients.
#include <utility>

#include "core/check.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "mhc/backends.hpp"
#include "mhc/plan/tensors.hpp"
#include "operators.hpp"

namespace hyperfuse::mhc {
namespace {

// The axes and sizes of a weight, and so of its gradient.
struct WeightForm {
  std::string_view axes;
  Shape sizes;
};

WeightForm fn_form(const Step& step) {
  return {step.is_head ? "[n, n d]" : "[(2 + n) n, n d]", {step.rows(), step.streams * step.width}};
}

WeightForm scale_form(const Step& step) {
  return {step.is_head ? "[gate]" : "[gate, post, comb]", {step.scales()}};
}

WeightForm base_form(const Step& step) {
  return {step.is_head ? "[n]" : "[(2 + n) n]", {step.rows()}};
}

// What `pre` and `head` have in common.
template <class Args>
Step projection_inputs(const Args& args, const Arguments& arguments, Call& call) {
  const auto weight = [&](std::string_view name, const Input& tensor, const WeightForm& form) {
    Check(name, tensor, call.device()).widens_to(arguments.real()).shape(form.axes, form.sizes);
    return call.dense(tensor, arguments.real());
  };
  check_epsilon("eps", args.eps);
  check_epsilon("norm_eps", args.norm_eps);
  Step step{arguments.extent()};
  step.is_head = std::is_same_v<Args, HeadArgs>;
  step.fn = weight("fn", args.fn, fn_form(step));
  step.scale = weight("scale", args.scale, scale_form(step));
  step.base = weight("base", args.base, base_form(step));
  step.x = call.dense(args.x, step.dtype);
  step.eps = Scalar(args.eps);
  step.norm_eps = Scalar(args.norm_eps);
  return step;
}

Step pre_inputs(const PreArgs& args, const Arguments& arguments, Call& call) {
  check_range("sinkhorn_iters", args.sinkhorn_iters, 1, kMaxSinkhornIters);
  check_finite("post_mult", args.post_mult);
  check_epsilon("out_norm_eps", args.out_norm_eps);
  Step step = projection_inputs(args, arguments, call);
  step.sinkhorn_iters = static_cast<int>(args.sinkhorn_iters);
  step.post_mult = Scalar(args.post_mult);
  step.out_norm_eps = Scalar(args.out_norm_eps);
  if (args.shift) step.given_gate = arguments.input("gate", args.shift->gate, Kind::gate);
  if (const auto& weight = args.out_norm_weight) {
    Check("out_norm_weight", *weight, call.device())
        .widens_to(arguments.real())
        .shape("[d]", {step.width});
    // Models keep it in the streams' type, and widening it would cost decoding a launch.
    step.norm_weight_is_narrow = weight->dtype == step.dtype && size_of(step.dtype) == 2;
    step.norm_weight =
        call.dense(*weight, step.norm_weight_is_narrow ? step.dtype : arguments.real());
  }
  return step;
}

template <class Args>
void add_projection_outputs(Step& step, const Args& args, const Arguments& arguments) {
  step.y = arguments.output("y", args.y, Kind::row);
  if (args.saved) step.saved = arguments.output("saved", *args.saved, Kind::saved);
}

void run_forward(const Step& step, const Mix* previous, Call& call) {
  if (step.tokens == 0) return;
  if (call.is_vectorised(step.dtype)) return cpu::run(step, call, previous);
  const auto in_passes = [&] {
    if (previous != nullptr) run_portably(*previous, step.dtype, call);
    run_portably(step, step.dtype, call);
  };
  if constexpr (kCudaBuilt) {
    if (call.backend() == Backend::sm90 && sm90::suits_step(step, call.device().index)) {
      if (previous != nullptr && !sm90::fuses_post(step.dtype))
        cuda::run(*std::exchange(previous, nullptr), call);
      return sm90::run(step, previous, call.set_aside(in_passes), call);
    }
  }
  in_passes();
}

// What the backwards of `pre` and `head` have in common.
template <class Args>
StepBackward projection_gradients(const Step& step, const Args& args, const Arguments& arguments,
                                  Call& call) {
  const auto weight_gradient = [&](std::string_view name, const Output& tensor,
                                   const WeightForm& form) {
    const Out gradient = call.output(name, tensor, arguments.real(), form.axes, form.sizes);
    if (step.tokens == 0) call.enqueue_zeros(gradient, element_count(form.sizes), arguments.real());
    return gradient;
  };
  StepBackward backward{
      .step = step,
      .saved = arguments.input("saved", args.saved, Kind::saved),
      .grad_y = arguments.input("grad_y", args.grad_y, Kind::row),
      .grad_x = arguments.output("grad_x", args.grad_x, Kind::streams),
      .grad_scale = weight_gradient("grad_scale", args.grad_scale, scale_form(step)),
      .grad_base = weight_gradient("grad_base", args.grad_base, base_form(step))};
  if (args.grad_fn) backward.grad_fn = weight_gradient("grad_fn", *args.grad_fn, fn_form(step));
  if constexpr (std::is_same_v<Args, PreBackwardArgs>) {
    if (args.forward.out_norm_weight) {
      backward.grad_norm_weight =
          weight_gradient("grad_out_norm_weight", args.grad_out_norm_weight, {"[d]", {step.width}});
    }
  }
  return backward;
}

// `backward` has the x and grad_x of `previous` when it comes.
void run_post_pre_backward(StepBackward backward, MixBackward previous, Call& call) {
  Step& step = backward.step;
  if (call.is_vectorised(step.dtype)) return cpu::run_fused(backward, previous, call);
  if constexpr (kCudaBuilt) {
    if (call.on_gpu() && cuda::fuses_backward(step)) {
      step.x = {};
      backward.grad_x = {};
      return cuda::run_fused(backward, previous, call);
    }
  }
  const std::int64_t elements = step.tokens * step.streams * step.width;
  previous.mix.x_new = call.scratch(elements, step.dtype);
  step.x = previous.mix.x_new.in();
  // Rounded to 16 bits here, it would be the main error in the gradients of `post` and `comb`.
  backward.grad_is_wide = previous.grad_is_wide = true;
  backward.grad_x = call.scratch(elements, coefficient_dtype(step.dtype));
  previous.grad_x_new = backward.grad_x.in();
  run_portably(previous.mix, step.dtype, call);
  run_portably(backward, step.dtype, call);
  run_portably(previous, step.dtype, call);
}

}  // namespace

void plan(const PreArgs& args, Call& call) {
  const auto arguments = Arguments::of_streams(args.x, call);
  Step step = pre_inputs(args, arguments, call);
  std::optional<Mix> mix;
  if (const auto& previous = args.previous) {
    mix = mix_inputs(arguments, step.x, previous->h, previous->post, previous->comb);
    mix->x_new = arguments.output("x_new", previous->x_new, Kind::streams);
    step.x = mix->x_new.in();
  }
  add_projection_outputs(step, args, arguments);
  step.post = arguments.output("post", args.post, Kind::gate);
  step.comb = arguments.output("comb", args.comb, Kind::matrix);
  if (args.shift) step.next_gate = arguments.output("next_gate", args.shift->next_gate, Kind::gate);
  run_forward(step, mix ? &*mix : nullptr, call);
}

void plan(const HeadArgs& args, Call& call) {
  const auto arguments = Arguments::of_streams(args.x, call);
  Step step = projection_inputs(args, arguments, call);
  add_projection_outputs(step, args, arguments);
  run_forward(step, nullptr, call);
}

void plan(const PreBackwardArgs& args, Call& call) {
  const PreArgs& forward = args.forward;
  const auto arguments = Arguments::of_streams(forward.x, call);
  const Step step = pre_inputs(forward, arguments, call);
  StepBackward backward = projection_gradients(step, args, arguments, call);
  backward.grad_post = arguments.input("grad_post", args.grad_post, Kind::gate);
  backward.grad_comb = arguments.input("grad_comb", args.grad_comb, Kind::matrix);
  if (forward.shift) {
    backward.grad_next_gate = arguments.input("grad_next_gate", args.grad_next_gate, Kind::gate);
    backward.grad_given_gate = arguments.output("grad_gate", args.grad_gate, Kind::gate);
  }
  if (!forward.previous) {
    if (args.grad_x_new) reject("grad_x_new", "none, since there is no `previous`", "a tensor");
    if (step.tokens > 0) run_portably(backward, step.dtype, call);
    return;
  }

  if (args.grad_x_new) {
    backward.grad_x_from_later = arguments.input("grad_x_new", *args.grad_x_new, Kind::streams);
  }
  const MixBackward previous{
      .mix = mix_inputs(arguments, step.x, forward.previous->h, forward.previous->post,
                        forward.previous->comb),
      .grad_x_new = {},
      .grad_h = arguments.output("grad_h", args.grad_h, Kind::row),
      .grad_x = backward.grad_x,
      .grad_post = arguments.output("grad_previous_post", args.grad_previous_post, Kind::gate),
      .grad_comb = arguments.output("grad_previous_comb", args.grad_previous_comb, Kind::matrix)};
  if (step.tokens > 0) run_post_pre_backward(backward, previous, call);
}

void plan(const HeadBackwardArgs& args, Call& call) {
  const auto arguments = Arguments::of_streams(args.forward.x, call);
  const Step step = projection_inputs(args.forward, arguments, call);
  const StepBackward backward = projection_gradients(step, args, arguments, call);
  if (step.tokens > 0) run_portably(backward, step.dtype, call);
}

}  // namespace hyperfuse::mhc
