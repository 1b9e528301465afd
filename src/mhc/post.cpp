// Checks and dispatch of `post`.
#include "core/workspace.hpp"
#include "gpu/runtime.hpp"
#include "hyperfuse/backend.hpp"
#include "hyperfuse/mhc.hpp"
#include "mhc/backends.hpp"
#include "mhc/check.hpp"

namespace hyperfuse::mhc {
namespace {

struct Plan {
  Backend backend;
  Mix<> mix;
};

Plan make_plan(const PostArgs& args, Workspace& workspace) {
  const Input& x = args.x;
  const Extent extent = check_streams(x);
  const DType real = coefficient_dtype(x.dtype);
  const int n = extent.streams;
  Check("h", args.h, x.device)
      .dtype({x.dtype})
      .shape("[..., d]", with_tail(x.sizes, 2, {extent.width}));
  Check("post", args.post, x.device).widens_to(real).shape("[..., n]", with_tail(x.sizes, 2, {n}));
  Check("comb", args.comb, x.device)
      .widens_to(real)
      .shape("[..., n, n]", with_tail(x.sizes, 2, {n, n}));
  return {
      .backend = active_backend(x.device),
      .mix = {extent, workspace.dense(args.h, x.dtype), workspace.dense(x, x.dtype),
              workspace.dense(args.post, real), workspace.dense(args.comb, real), args.x_new.data}};
}

}  // namespace

std::size_t workspace_bytes(const PostArgs& args) {
  Workspace counter;
  make_plan(args, counter);
  return counter.bytes();
}

void post(const PostArgs& args, const Context& context) {
  Workspace workspace(context);
  const Plan plan = make_plan(args, workspace);
  check_output("x_new", args.x_new, args.x.device, args.x.dtype, "[..., n, d]", args.x.sizes);
  if (plan.mix.tokens == 0) return;
  const gpu::DeviceGuard guard(args.x.device);
  workspace.prepare();
  if constexpr (kCudaBuilt) {
    if (plan.backend != Backend::reference) return cuda::mix(plan.mix, context.stream);
  }
  reference::mix(plan.mix);
}

}  // namespace hyperfuse::mhc
