// Checks and dispatch of `logits` and its gradients.
#include "core/layout.hpp"
#include "mhc/logits/arguments.hpp"
#include "mhc/logits/params.hpp"

namespace hyperfuse::mhc {
namespace {

constexpr std::string_view kLogitsAxes = "[..., M]";
constexpr std::string_view kSavedAxes = "[..., M + 1]";

LogitsParams logits_inputs(const LogitsArgs& args, const Tensors& tensors, Call& call) {
  const auto [dtype, tokens, n, d] = tensors.shape();
  const Shape& sizes = args.fn.sizes;
  const std::int64_t rows = sizes.size() == 2 ? sizes[0] : 0;
  Check("fn", args.fn, call.device())
      .widens_to(tensors.real())
      .shape_if(rows >= 1 && rows <= kMaxLogits, "[M, n d] with M from 1 to 128")
      .shape("[M, n d]", {rows, n * d});
  LogitsParams params{.dtype = dtype,
                      .tokens = tokens,
                      .width = n * d,
                      .rows = static_cast<int>(rows),
                      .x = call.contiguous(args.x, dtype),
                      .fn = call.contiguous(args.fn, tensors.real())};
  table::load_settings(kLogitsArguments, args, params);
  return params;
}

}  // namespace

void plan(const LogitsArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.x, call);
  LogitsParams params = logits_inputs(args, tensors, call);
  const auto output = [&](auto name, const Output& tensor, auto axes, int count) {
    return call.output(name, tensor, tensors.real(), axes, with_tail(args.x.sizes, 2, {count}));
  };
  params.logits = output("logits", args.logits, kLogitsAxes, params.rows);
  if (args.saved) params.saved = output("saved", *args.saved, kSavedAxes, params.sums());
  if (params.tokens > 0) choose_and_dispatch("logits", params, params.dtype, call);
}

void plan(const LogitsBackwardArgs& args, Call& call) {
  const auto tensors = Tensors::of_streams(args.forward.x, call);
  const LogitsParams forward = logits_inputs(args.forward, tensors, call);
  const auto input = [&](auto name, const Input& tensor, auto axes, int count) {
    Check(name, tensor, call.device())
        .widens_to(tensors.real())
        .shape(axes, with_tail(args.forward.x.sizes, 2, {count}));
    return call.contiguous(tensor, tensors.real());
  };
  LogitsBackwardParams backward{
      .forward = forward,
      .saved = input("saved", args.saved, kSavedAxes, forward.sums()),
      .grad_logits = input("grad_logits", args.grad_logits, kLogitsAxes, forward.rows),
      .grad_x = tensors.output("grad_x", args.grad_x, Kind::streams)};
  if (args.grad_fn) {
    backward.grad_fn =
        call.output("grad_fn", *args.grad_fn, tensors.real(), "[M, n d]", args.forward.fn.sizes);
  }
  if (forward.tokens > 0)
    return choose_and_dispatch("logits_backward", backward, forward.dtype, call);
  if (args.grad_fn)
    call.enqueue_zeros(backward.grad_fn, forward.rows * forward.width, tensors.real());
}

}  // namespace hyperfuse::mhc
