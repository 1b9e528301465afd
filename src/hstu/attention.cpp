// Checks and dispatch of `attention`.
#include "core/check.hpp"
#include "core/layout.hpp"
#include "core/number.hpp"
#include "core/workspace.hpp"
#include "gpu/runtime.hpp"
#include "hstu/backends.hpp"
#include "hstu/offsets.hpp"
#include "hyperfuse/backend.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {
namespace {

struct Plan {
  Backend backend;
  Attention problem;
  Schedule schedule = {};
};

bool has_head_size(const Shape& sizes) {
  return sizes.size() == 3 && sizes[2] >= 1 && sizes[2] <= kMaxHeadSize;
}

void check_inputs(const AttentionArgs& args) {
  const Input& q = args.q;
  const Check q_check("q", q, q.device);
  q_check.floating().shape_if(has_head_size(q.sizes), "[total, H, Dqk] with Dqk from 1 to 256");
  const std::int64_t most = kMaxCount / std::max<std::int64_t>(q.sizes[1], 1);
  q_check.shape_if(q.sizes[0] <= most && most > 0, "[total, H, Dqk] with total H at most 2^30");
  Check("k", args.k, q.device).dtype({q.dtype}).shape("[total, H, Dqk]", q.sizes);
  const Check v_check("v", args.v, q.device);
  v_check.dtype({q.dtype}).shape_if(has_head_size(args.v.sizes),
                                    "[total, H, Dv] with Dv from 1 to 256");
  v_check.shape("[total, H, Dv]", with_tail(q.sizes, 1, {args.v.sizes[2]}));
  const Shape& offsets = args.seq_offsets.sizes;
  Check("seq_offsets", args.seq_offsets, q.device)
      .dtype({DType::int32, DType::int64})
      .shape_if(offsets.size() == 1 && offsets[0] >= 1 && offsets[0] - 1 <= most,
                "[B + 1] with B H from 0 to 2^30");

  // The longest length of an empty batch is 0, and nothing is divided by it.
  const int least = args.scale || q.sizes[0] == 0 ? 0 : 1;
  if (args.max_seq_len < least) {
    reject("max_seq_len", "at least " + std::to_string(least), std::to_string(args.max_seq_len));
  }
  check_finite("alpha", args.alpha);
  if (args.scale) check_finite("scale", *args.scale);
}

bool suits_sm90(const AttentionArgs& args) {
  return size_of(args.q.dtype) == 2 && args.q.sizes[2] % 8 == 0 && args.v.sizes[2] % 8 == 0;
}

// Copies only if the back end cannot read the rows where they are.
HeadRows head_rows(const Input& tensor, Backend backend, Workspace& workspace) {
  const std::int64_t width = tensor.sizes[2];
  const HeadRows packed{
      .data = nullptr, .row_stride = tensor.sizes[1] * width, .head_stride = width};
  // The stride of an axis of size 1 is arbitrary.
  const HeadRows given{
      .data = tensor.data,
      .row_stride = tensor.sizes[0] > 1 ? stride_of(tensor, 0) : packed.row_stride,
      .head_stride = tensor.sizes[1] > 1 ? stride_of(tensor, 1) : packed.head_stride};
  const auto suits_map = [](std::int64_t stride) { return stride > 0 && stride % 8 == 0; };
  const bool mappable =
      is_aligned(given.data) && suits_map(given.row_stride) && suits_map(given.head_stride);
  if ((width == 1 || stride_of(tensor, 2) == 1) && (backend != Backend::sm90 || mappable)) {
    return given;
  }
  return {workspace.dense(tensor, tensor.dtype), packed.row_stride, packed.head_stride};
}

Plan make_plan(const AttentionArgs& args, Workspace& workspace) {
  check_inputs(args);
  Backend backend = active_backend(args.q.device);
  if (backend == Backend::sm90 && !suits_sm90(args)) backend = Backend::cuda;
  const double default_scale =
      1.0 / static_cast<double>(std::max<std::int64_t>(args.max_seq_len, 1));
  Plan plan{.backend = backend,
            .problem = {.dtype = args.q.dtype,
                        .rows = static_cast<int>(args.q.sizes[0]),
                        .heads = static_cast<int>(args.q.sizes[1]),
                        .qk_size = static_cast<int>(args.q.sizes[2]),
                        .v_size = static_cast<int>(args.v.sizes[2]),
                        .sequences = static_cast<int>(args.seq_offsets.sizes[0] - 1),
                        .q = head_rows(args.q, backend, workspace),
                        .k = head_rows(args.k, backend, workspace),
                        .v = head_rows(args.v, backend, workspace),
                        .seq_offsets = integers_of(args.seq_offsets),
                        .out = args.out.data,
                        .alpha = args.alpha,
                        .scale = args.scale.value_or(default_scale),
                        .visibility = {.causal = args.causal}}};
  if constexpr (kCudaBuilt) {
    if (backend != Backend::reference) {
      plan.schedule = reserve_schedule(
          plan.problem, backend == Backend::sm90 ? sm90::kQueriesPerTile : cuda::kQueriesPerTile,
          workspace);
    }
  }
  return plan;
}

}  // namespace

std::size_t workspace_bytes(const AttentionArgs& args) {
  Workspace counter;
  make_plan(args, counter);
  return counter.bytes();
}

void attention(const AttentionArgs& args, const Context& context) {
  Workspace workspace(context);
  const auto [backend, problem, schedule] = make_plan(args, workspace);
  check_output("out", args.out, args.q.device, args.q.dtype, "[total, H, Dv]", args.v.sizes);
  const gpu::DeviceGuard guard(args.q.device);
  check_offset_values(args.seq_offsets, problem.rows, context.stream);
  if (problem.rows == 0 || problem.heads == 0) return;
  workspace.prepare();
  if constexpr (kCudaBuilt) {
    if (backend != Backend::reference) {
      plan_schedule(problem, schedule, context.stream);
      return (backend == Backend::sm90 ? sm90::forward : cuda::forward)(problem, schedule,
                                                                        context.stream);
    }
  }
  reference::forward(problem);
}

}  // namespace hyperfuse::hstu
