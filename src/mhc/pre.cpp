// Checks and dispatch of `pre`.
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
  Step<> step;
  float* scratch = nullptr;
};

Settings<double> check_settings(const PreArgs& args) {
  check_range("sinkhorn_iters", args.sinkhorn_iters, 1, kMaxSinkhornIters);
  check_epsilon("eps", args.eps);
  check_epsilon("norm_eps", args.norm_eps);
  check_finite("post_mult", args.post_mult);
  return {static_cast<int>(args.sinkhorn_iters), args.eps, args.norm_eps, args.post_mult};
}

Plan make_plan(const PreArgs& args, Workspace& workspace) {
  const Extent extent = check_streams(args.x);
  const Device device = args.x.device;
  const DType real = coefficient_dtype(extent.dtype);
  const int mixes = mix_count(extent.streams);
  Check("fn", args.fn, device)
      .widens_to(real)
      .shape("[(2 + n) n, n d]", {mixes, extent.streams * extent.width});
  Check("scale", args.scale, device).widens_to(real).shape("[gate, post, comb]", {3});
  Check("base", args.base, device).widens_to(real).shape("[(2 + n) n]", {mixes});

  Plan plan{.backend = active_backend(device),
            .step = {extent, workspace.dense(args.x, extent.dtype), workspace.dense(args.fn, real),
                     workspace.dense(args.scale, real), workspace.dense(args.base, real),
                     args.y.data, args.post.data, args.comb.data, check_settings(args)}};
  if constexpr (kCudaBuilt) {
    if (plan.backend == Backend::sm90 && sm90::suits_step(extent, device.index)) {
      plan.scratch = workspace.take<float>(sm90::step_scratch_floats(extent));
    } else if (plan.backend != Backend::reference) {
      plan.backend = Backend::cuda;
      plan.scratch = workspace.take<float>(cuda::step_scratch_floats(extent));
    }
  }
  return plan;
}

void check_outputs(const PreArgs& args, const Extent& extent) {
  const Input& x = args.x;
  const DType real = coefficient_dtype(x.dtype);
  const int n = extent.streams;
  check_output("y", args.y, x.device, x.dtype, "[..., d]", with_tail(x.sizes, 2, {extent.width}));
  check_output("post", args.post, x.device, real, "[..., n]", with_tail(x.sizes, 2, {n}));
  check_output("comb", args.comb, x.device, real, "[..., n, n]", with_tail(x.sizes, 2, {n, n}));
}

}  // namespace

std::size_t workspace_bytes(const PreArgs& args) {
  Workspace counter;
  make_plan(args, counter);
  return counter.bytes();
}

void pre(const PreArgs& args, const Context& context) {
  Workspace workspace(context);
  const Plan plan = make_plan(args, workspace);
  check_outputs(args, plan.step);
  if (plan.step.tokens == 0) return;
  const gpu::DeviceGuard guard(args.x.device);
  workspace.prepare();
  if constexpr (kCudaBuilt) {
    if (plan.backend == Backend::sm90) return sm90::step(plan.step, plan.scratch, context.stream);
    if (plan.backend == Backend::cuda) return cuda::step(plan.step, plan.scratch, context.stream);
  }
  reference::step(plan.step);
}

}  // namespace hyperfuse::mhc
