// Every form of `pre`, and `head`.
#include <stdexcept>
#include <string>

#include "torch_call.hpp"

namespace hyperfuse::binding {
namespace {

const Tensor& given(const MaybeTensor& tensor) {
  if (!tensor) throw std::invalid_argument("post, comb and gradients must come with their tensors");
  return *tensor;
}

mhc::PreArgs pre_args(const Tensor& x, const Tensor& fn, const Tensor& scale, const Tensor& base,
                      const MaybeTensor& h, const MaybeTensor& post, const MaybeTensor& comb,
                      const MaybeTensor& gate, const MaybeTensor& out_norm_weight,
                      std::int64_t sinkhorn_iters, double eps, double norm_eps, double post_mult,
                      double out_norm_eps) {
  mhc::PreArgs args{.x = input("x", x),
                    .fn = input("fn", fn),
                    .scale = input("scale", scale),
                    .base = input("base", base),
                    .sinkhorn_iters = sinkhorn_iters,
                    .eps = eps,
                    .norm_eps = norm_eps,
                    .post_mult = post_mult,
                    .out_norm_eps = out_norm_eps};
  if (h) args.previous = {input("h", *h), input("post", given(post)), input("comb", given(comb))};
  if (gate) args.shift = {input("gate", *gate)};
  args.out_norm_weight = input("out_norm_weight", out_norm_weight);
  return args;
}

// The operators' parameters end with those of `pre_args`, which this gives as `Forward`.
template <class Function>
struct PreOperators;

template <class... Forward>
struct PreOperators<mhc::PreArgs(Forward...)> {
  // y, post, comb, x_new, next_gate, saved
  template <bool kSaves>
  static std::tuple<Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor, MaybeTensor> forward(
      Forward... inputs) {
    mhc::PreArgs args = pre_args(inputs...);
    if (kSaves) args.saved.emplace();
    const TorchCall call(args);
    return std::tuple_cat(call.results(args.y, args.post, args.comb),
                          std::tuple{call.result(args.previous ? &args.previous->x_new : nullptr),
                                     call.result(args.shift ? &args.shift->next_gate : nullptr),
                                     call.result(member_of(args.saved))});
  }

  // The gradients of the forward's nine tensors.
  static std::tuple<Tensor, MaybeTensor, Tensor, Tensor, MaybeTensor, MaybeTensor, MaybeTensor,
                    MaybeTensor, MaybeTensor>
  backward(const Tensor& grad_y, const Tensor& grad_post, const Tensor& grad_comb,
           const MaybeTensor& grad_x_new, const MaybeTensor& grad_next_gate, const Tensor& saved,
           std::int64_t wants_fn, Forward... inputs) {
    mhc::PreBackwardArgs args{.forward = pre_args(inputs...),
                              .saved = input("saved", saved),
                              .grad_y = input("grad_y", grad_y),
                              .grad_post = input("grad_post", grad_post),
                              .grad_comb = input("grad_comb", grad_comb)};
    args.grad_x_new = input("grad_x_new", grad_x_new);
    if (args.forward.shift) args.grad_next_gate = input("grad_next_gate", given(grad_next_gate));
    // Not a bool, because DTensor remembers a call's settings only from the first integer on.
    if (wants_fn != 0) args.grad_fn.emplace();
    const TorchCall call(args);
    const auto [grad_x, grad_scale, grad_base] =
        call.results(args.grad_x, args.grad_scale, args.grad_base);
    return {grad_x,
            call.result(member_of(args.grad_fn)),
            grad_scale,
            grad_base,
            call.result(&args.grad_h),
            call.result(&args.grad_previous_post),
            call.result(&args.grad_previous_comb),
            call.result(&args.grad_gate),
            call.result(&args.grad_out_norm_weight)};
  }
};

using Pre = PreOperators<decltype(pre_args)>;

mhc::HeadArgs head_args(const Tensor& x, const Tensor& fn, const Tensor& scale, const Tensor& base,
                        double eps, double norm_eps) {
  return {.x = input("x", x),
          .fn = input("fn", fn),
          .scale = input("scale", scale),
          .base = input("base", base),
          .eps = eps,
          .norm_eps = norm_eps};
}

// y, saved
std::tuple<Tensor, Tensor> head(const Tensor& x, const Tensor& fn, const Tensor& scale,
                                const Tensor& base, double eps, double norm_eps) {
  mhc::HeadArgs args = head_args(x, fn, scale, base, eps, norm_eps);
  const Output& saved = args.saved.emplace();
  return TorchCall(args).results(args.y, saved);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> head_backward(const Tensor& grad_y, const Tensor& saved,
                                                         const Tensor& x, const Tensor& fn,
                                                         const Tensor& scale, const Tensor& base,
                                                         double eps, double norm_eps) {
  mhc::HeadBackwardArgs args{head_args(x, fn, scale, base, eps, norm_eps), input("saved", saved),
                             input("grad_y", grad_y)};
  const Output& grad_fn = args.grad_fn.emplace();
  return TorchCall(args).results(args.grad_x, grad_fn, args.grad_scale, args.grad_base);
}

void implement(Library& library) {
  library.impl("mhc_pre", TORCH_BOX(&Pre::forward<true>));
  library.impl("mhc_pre_inference", TORCH_BOX(&Pre::forward<false>));
  library.impl("mhc_pre_backward", TORCH_BOX(&Pre::backward));
  library.impl("mhc_head", TORCH_BOX(&head));
  library.impl("mhc_head_backward", TORCH_BOX(&head_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hyperfuse, library) {
  const auto define = [&](const std::string& schema) { library.def(schema.c_str()); };
  const std::string weights = "Tensor x, Tensor fn, Tensor scale, Tensor base, ";
  const std::string pre =
      weights +
      "Tensor? h, Tensor? post, Tensor? comb, Tensor? gate, Tensor? out_norm_weight, "
      "int sinkhorn_iters, float eps, float norm_eps, float post_mult, float out_norm_eps) -> ";
  const std::string results = "(Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)";
  define("mhc_pre(" + pre + results);
  // It has no autograd formula, whose Python code would double a decoding step's host time.
  define("mhc_pre_inference(" + pre + results);
  define(
      "mhc_pre_backward(Tensor grad_y, Tensor grad_post, Tensor grad_comb, Tensor? grad_x_new, "
      "Tensor? grad_next_gate, Tensor saved, int wants_fn, " +
      pre + "(Tensor, Tensor?, Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
  const std::string head = weights + "float eps, float norm_eps) -> ";
  define("mhc_head(" + head + "(Tensor, Tensor)");
  define("mhc_head_backward(Tensor grad_y, Tensor saved, " + head +
         "(Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library); }

}  // namespace hyperfuse::binding
