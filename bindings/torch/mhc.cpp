#include "hyperfuse/mhc.hpp"

#include <tuple>

#include "call.hpp"
#include "core/layout.hpp"

namespace hyperfuse::binding {
namespace {

// Each asks for its workspace first: that checks the inputs whose sizes the outputs take.

std::tuple<Tensor, Tensor, Tensor> pre(const Tensor& x, const Tensor& fn, const Tensor& scale,
                                       const Tensor& base, std::int64_t sinkhorn_iters, double eps,
                                       double norm_eps, double post_mult) {
  mhc::PreArgs args{.x = input("x", x),
                    .fn = input("fn", fn),
                    .scale = input("scale", scale),
                    .base = input("base", base),
                    .sinkhorn_iters = sinkhorn_iters,
                    .eps = eps,
                    .norm_eps = norm_eps,
                    .post_mult = post_mult};
  const Device device = args.x.device;
  const CallContext context(device, mhc::workspace_bytes(args));
  const Shape& sizes = args.x.sizes;
  const std::int64_t n = sizes.end()[-2];
  const DType real = mhc::coefficient_dtype(args.x.dtype);
  std::tuple results{allocate(args.y, device, args.x.dtype, with_tail(sizes, 2, {sizes.back()})),
                     allocate(args.post, device, real, with_tail(sizes, 2, {n})),
                     allocate(args.comb, device, real, with_tail(sizes, 2, {n, n}))};
  mhc::pre(args, context.get());
  return results;
}

Tensor post(const Tensor& h, const Tensor& x, const Tensor& post, const Tensor& comb) {
  mhc::PostArgs args{.h = input("h", h),
                     .x = input("x", x),
                     .post = input("post", post),
                     .comb = input("comb", comb)};
  const CallContext context(args.x.device, mhc::workspace_bytes(args));
  Tensor x_new = allocate(args.x_new, args.x.device, args.x.dtype, args.x.sizes);
  mhc::post(args, context.get());
  return x_new;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("mhc_pre", TORCH_BOX(&pre));
  library.impl("mhc_post", TORCH_BOX(&post));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hyperfuse, library) {
  library.def(
      "mhc_pre(Tensor x, Tensor fn, Tensor scale, Tensor base, int sinkhorn_iters, float eps, "
      "float norm_eps, float post_mult) -> (Tensor, Tensor, Tensor)");
  library.def("mhc_post(Tensor h, Tensor x, Tensor post, Tensor comb) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library); }

}  // namespace hyperfuse::binding
