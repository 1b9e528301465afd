// Checks of every form of `pre`, of `head`, of `collapse` with the norm, and of their gradients.
#include <array>

#include "core/check.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "mhc/post/arguments.hpp"
#include "mhc/pre/arguments.hpp"
#include "mhc/pre/plan/choose_kernel.hpp"

namespace hyperfuse::mhc {
namespace {

// The axes and sizes of a weight, and so of its gradient.
struct WeightForm {
  std::string_view axes;
  Shape sizes;
};

WeightForm fn_form(const PreParams& pre) {
  constexpr std::array kAxes{"[n, n d]", "[2 n, n d]", "[(2 + n) n, n d]"};
  return {kAxes[pre.scales - 1], {pre.rows(), pre.streams * pre.width}};
}

WeightForm scale_form(const PreParams& pre) {
  constexpr std::array kAxes{"[gate]", "[gate, post]", "[gate, post, comb]"};
  return {kAxes[pre.scales - 1], {pre.scales}};
}

WeightForm base_form(const PreParams& pre) {
  constexpr std::array kAxes{"[n]", "[2 n]", "[(2 + n) n]"};
  return {kAxes[pre.scales - 1], {pre.rows()}};
}

int scales_of(const HeadArgs& /*args*/) { return 1; }
int scales_of(const PreArgs& args) { return args.mix_streams ? 3 : 2; }

void add_norm_weight(PreParams& pre, const std::optional<Input>& weight, const Tensors& tensors,
                     Call& call) {
  if (!weight) return;
  Check("out_norm_weight", *weight, call.device())
      .widens_to(tensors.real())
      .shape("[d]", {pre.width});
  // Models store it in the streams' type. Widening it would add a launch to each decoding step.
  pre.norm_weight_is_narrow = weight->dtype == pre.dtype && size_of(pre.dtype) == 2;
  pre.norm_weight = call.contiguous(*weight, pre.norm_weight_dtype());
}

// What `pre` and `head` have in common.
template <class Args>
PreParams projection_inputs(const Args& args, const auto& arguments, const Tensors& tensors,
                            Call& call) {
  const auto weight = [&](std::string_view name, const Input& tensor, const WeightForm& form) {
    Check(name, tensor, call.device()).widens_to(tensors.real()).shape(form.axes, form.sizes);
    return call.contiguous(tensor, tensors.real());
  };
  PreParams pre{tensors.shape()};
  table::load_settings(arguments, args, pre);
  pre.scales = scales_of(args);
  pre.fn = weight("fn", args.fn, fn_form(pre));
  pre.scale = weight("scale", args.scale, scale_form(pre));
  pre.base = weight("base", args.base, base_form(pre));
  pre.x = call.contiguous(args.x, pre.dtype);
  add_norm_weight(pre, args.out_norm_weight, tensors, call);
  return pre;
}

PreParams collapse_inputs(const CollapseArgs& args, const Tensors& tensors, Call& call) {
  PreParams pre{tensors.shape()};
  table::load_settings(kOutNormArguments, args, pre);
  pre.scales = 0;
  pre.given_gate = tensors.input("gate", args.gate, Kind::gate);
  pre.x = call.contiguous(args.x, pre.dtype);
  add_norm_weight(pre, args.out_norm_weight, tensors, call);
  return pre;
}

PreParams pre_inputs(const PreArgs& args, const Tensors& tensors, Call& call) {
  PreParams pre = projection_inputs(args, kPreArguments, tensors, call);
  if (args.shift) pre.given_gate = tensors.input("gate", args.shift->gate, Kind::gate);
  return pre;
}

template <class Args>
void add_projection_outputs(PreParams& pre, const Args& args, const Tensors& tensors) {
  pre.y = tensors.output("y", args.y, Kind::row);
  if (args.saved) pre.saved = tensors.output("saved", *args.saved, Kind::saved);
}

template <class Args>
PreBackwardParams gradients_of(const PreParams& pre, const Args& args, const Tensors& tensors,
                               Call& call) {
  const auto weight_gradient = [&](std::string_view name, const Output& tensor,
                                   const WeightForm& form) {
    const OutputPtr gradient = call.output(name, tensor, tensors.real(), form.axes, form.sizes);
    if (pre.tokens == 0) call.enqueue_zeros(gradient, element_count(form.sizes), tensors.real());
    return gradient;
  };
  PreBackwardParams backward{.forward = pre,
                             .saved = tensors.input("saved", args.saved, Kind::saved),
                             .grad_y = tensors.input("grad_y", args.grad_y, Kind::row),
                             .grad_x = tensors.output("grad_x", args.grad_x, Kind::streams)};
  if constexpr (!std::is_same_v<Args, CollapseBackwardArgs>) {
    backward.grad_scale = weight_gradient("grad_scale", args.grad_scale, scale_form(pre));
    backward.grad_base = weight_gradient("grad_base", args.grad_base, base_form(pre));
    if (args.grad_fn) backward.grad_fn = weight_gradient("grad_fn", *args.grad_fn, fn_form(pre));
  }
  if (args.forward.out_norm_weight) {
    backward.grad_norm_weight =
        weight_gradient("grad_out_norm_weight", args.grad_out_norm_weight, {"[d]", {pre.width}});
  }
  return backward;
}

}  // namespace

void plan(const PreArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.x, call);
  PreParams pre = pre_inputs(args, tensors, call);
  std::optional<PostParams> post_params;
  if (const auto& previous = args.previous) {
    post_params = post_params_of(tensors, pre.x, previous->h, previous->post, previous->comb);
    post_params->x_new = tensors.output("x_new", previous->x_new, Kind::streams);
    pre.x = post_params->x_new.in();
  }
  add_projection_outputs(pre, args, tensors);
  pre.post = tensors.output("post", args.post, Kind::gate);
  pre.comb = tensors.output("comb", args.comb, comb_kind(pre.has_comb()));
  if (args.shift) pre.next_gate = tensors.output("next_gate", args.shift->next_gate, Kind::gate);
  run_forward(pre, post_params ? &*post_params : nullptr, call);
}

void plan(const HeadArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.x, call);
  PreParams pre = projection_inputs(args, kHeadNormArguments, tensors, call);
  add_projection_outputs(pre, args, tensors);
  run_forward(pre, nullptr, call);
}

void plan(const PreBackwardArgs& args, Call& call) {
  const PreArgs& forward = args.forward;
  const auto tensors = Tensors::of_streams(forward.x, call);
  const PreParams pre = pre_inputs(forward, tensors, call);
  PreBackwardParams backward = gradients_of(pre, args, tensors, call);
  backward.grad_post = tensors.input("grad_post", args.grad_post, Kind::gate);
  backward.grad_comb = tensors.input("grad_comb", args.grad_comb, comb_kind(pre.has_comb()));
  if (forward.shift) {
    backward.grad_next_gate = tensors.input("grad_next_gate", args.grad_next_gate, Kind::gate);
    backward.grad_given_gate = tensors.output("grad_gate", args.grad_gate, Kind::gate);
  }
  if (!forward.previous) {
    if (args.grad_x_new) reject("grad_x_new", "none, since there is no `previous`", "a tensor");
    return run_backward(backward, nullptr, call);
  }

  if (args.grad_x_new) {
    backward.grad_x_from_later = tensors.input("grad_x_new", *args.grad_x_new, Kind::streams);
  }
  const PostBackwardParams previous{
      .forward = post_params_of(tensors, pre.x, forward.previous->h, forward.previous->post,
                                forward.previous->comb),
      .grad_x_new = {},
      .grad_h = tensors.output("grad_h", args.grad_h, Kind::row),
      .grad_x = backward.grad_x,
      .grad_post = tensors.output("grad_previous_post", args.grad_previous_post, Kind::gate),
      .grad_comb = tensors.output("grad_previous_comb", args.grad_previous_comb,
                                  comb_kind(forward.previous->comb))};
  run_backward(backward, &previous, call);
}

void plan(const HeadBackwardArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.forward.x, call);
  const PreParams pre = projection_inputs(args.forward, kHeadNormArguments, tensors, call);
  run_backward(gradients_of(pre, args, tensors, call), nullptr, call);
}

void plan_with_norm(const CollapseArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.x, call);
  PreParams pre = collapse_inputs(args, tensors, call);
  add_projection_outputs(pre, args, tensors);
  run_forward(pre, nullptr, call);
}

void plan_with_norm(const CollapseBackwardArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.forward.x, call);
  PreBackwardParams backward =
      gradients_of(collapse_inputs(args.forward, tensors, call), args, tensors, call);
  backward.grad_given_gate = tensors.output("grad_gate", args.grad_gate, Kind::gate);
  run_backward(backward, nullptr, call);
}

}  // namespace hyperfuse::mhc
