// The mHC operators that have no projection.
#include "torch_call.hpp"

namespace hyperfuse::binding {
namespace {

using TwoTensors = std::tuple<Tensor, Tensor>;

mhc::PostArgs post_args(const Tensor& h, const Tensor& x, const Tensor& post, const Tensor& comb) {
  return {input("h", h), input("x", x), input("post", post), input("comb", comb)};
}

Tensor post(const Tensor& h, const Tensor& x, const Tensor& post, const Tensor& comb) {
  const mhc::PostArgs args = post_args(h, x, post, comb);
  return run(args, args.x_new);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> post_backward(const Tensor& grad, const Tensor& h,
                                                         const Tensor& x, const Tensor& post,
                                                         const Tensor& comb) {
  const mhc::PostBackwardArgs args{post_args(h, x, post, comb), input("grad_x_new", grad)};
  return TorchCall(args).results(args.grad_h, args.grad_x, args.grad_post, args.grad_comb);
}

Tensor collapse(const Tensor& x, const Tensor& gate) {
  const mhc::CollapseArgs args{input("x", x), input("gate", gate)};
  return run(args, args.y);
}

TwoTensors collapse_backward(const Tensor& grad, const Tensor& x, const Tensor& gate) {
  const mhc::CollapseBackwardArgs args{{input("x", x), input("gate", gate)}, input("grad_y", grad)};
  return TorchCall(args).results(args.grad_x, args.grad_gate);
}

Tensor distribute(const Tensor& h, const Tensor& post) {
  const mhc::DistributeArgs args{input("h", h), input("post", post)};
  return run(args, args.out);
}

TwoTensors distribute_backward(const Tensor& grad, const Tensor& h, const Tensor& post) {
  const mhc::DistributeBackwardArgs args{{input("h", h), input("post", post)},
                                         input("grad_out", grad)};
  return TorchCall(args).results(args.grad_h, args.grad_post);
}

Tensor broadcast(const Tensor& x, const Tensor& weights) {
  const mhc::BroadcastArgs args{input("x", x), input("weights", weights)};
  return run(args, args.out);
}

TwoTensors broadcast_backward(const Tensor& grad, const Tensor& x, const Tensor& weights) {
  const mhc::BroadcastBackwardArgs args{{input("x", x), input("weights", weights)},
                                        input("grad_out", grad)};
  return TorchCall(args).results(args.grad_x, args.grad_weights);
}

Tensor sinkhorn(const Tensor& logits, std::int64_t iters, double eps) {
  const mhc::SinkhornArgs args{.logits = input("logits", logits), .iters = iters, .eps = eps};
  return run(args, args.comb);
}

Tensor sinkhorn_backward(const Tensor& grad, const Tensor& logits, std::int64_t iters, double eps) {
  const mhc::SinkhornBackwardArgs args{
      {.logits = input("logits", logits), .iters = iters, .eps = eps}, input("grad_comb", grad)};
  return run(args, args.grad_logits);
}

void implement(Library& library) {
  library.impl("mhc_post", TORCH_BOX(&post));
  library.impl("mhc_post_backward", TORCH_BOX(&post_backward));
  library.impl("mhc_collapse", TORCH_BOX(&collapse));
  library.impl("mhc_collapse_backward", TORCH_BOX(&collapse_backward));
  library.impl("mhc_distribute", TORCH_BOX(&distribute));
  library.impl("mhc_distribute_backward", TORCH_BOX(&distribute_backward));
  library.impl("mhc_broadcast", TORCH_BOX(&broadcast));
  library.impl("mhc_broadcast_backward", TORCH_BOX(&broadcast_backward));
  library.impl("mhc_sinkhorn", TORCH_BOX(&sinkhorn));
  library.impl("mhc_sinkhorn_backward", TORCH_BOX(&sinkhorn_backward));
}

}  // namespace

// A backward takes the result's gradient, then the forward's arguments.
STABLE_TORCH_LIBRARY_FRAGMENT(hyperfuse, library) {
  const auto define = [&](const std::string& name, const std::string& arguments,
                          const std::string& gradients) {
    library.def((name + "(" + arguments + ") -> Tensor").c_str());
    library.def((name + "_backward(Tensor grad, " + arguments + ") -> " + gradients).c_str());
  };
  define("mhc_post", "Tensor h, Tensor x, Tensor post, Tensor comb",
         "(Tensor, Tensor, Tensor, Tensor)");
  define("mhc_collapse", "Tensor x, Tensor gate", "(Tensor, Tensor)");
  define("mhc_distribute", "Tensor h, Tensor post", "(Tensor, Tensor)");
  define("mhc_broadcast", "Tensor x, Tensor weights", "(Tensor, Tensor)");
  define("mhc_sinkhorn", "Tensor logits, int iters, float eps", "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library); }

}  // namespace hyperfuse::binding
