// Checks and dispatch of `attention`.
#include <algorithm>
#include <functional>

#include "core/check.hpp"
#include "core/layout.hpp"
#include "core/number.hpp"
#include "hstu/backends.hpp"
#include "hstu/offsets.hpp"
#include "operators.hpp"

namespace hyperfuse::hstu {
namespace {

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
HeadRows head_rows(const Input& tensor, Backend backend, Call& call) {
  const std::int64_t width = tensor.sizes[2];
  const HeadRows packed{
      .data = nullptr, .row_stride = tensor.sizes[1] * width, .head_stride = width};
  // The stride of an axis of size 1 is arbitrary.
  const HeadRows given{
      .data = tensor.data,
      .row_stride = tensor.sizes[0] > 1 ? stride_of(tensor, 0) : packed.row_stride,
      .head_stride = tensor.sizes[1] > 1 ? stride_of(tensor, 1) : packed.head_stride};
  const auto suits_map = [](std::int64_t stride) {
    return stride > 0 && stride < (std::int64_t{1} << 32U) && stride % 8 == 0;
  };
  const bool mappable =
      is_aligned(given.data) && suits_map(given.row_stride) && suits_map(given.head_stride);
  if ((width == 1 || stride_of(tensor, 2) == 1) && (backend != Backend::sm90 || mappable)) {
    return given;
  }
  return {call.dense(tensor, tensor.dtype).address, packed.row_stride, packed.head_stride};
}

}  // namespace

void plan(const AttentionArgs& args, Call& call) {
  check_inputs(args);
  call.run_on(args.q.device);
  const Backend backend =
      call.backend() == Backend::sm90 && !suits_sm90(args) ? Backend::cuda : call.backend();
  const std::int64_t rows = args.q.sizes[0];
  call.enqueue(std::bind_front(check_offset_values, args.seq_offsets, rows));
  const double default_scale =
      1.0 / static_cast<double>(std::max<std::int64_t>(args.max_seq_len, 1));
  const Attention problem{
      .dtype = args.q.dtype,
      .rows = static_cast<int>(rows),
      .heads = static_cast<int>(args.q.sizes[1]),
      .qk_size = static_cast<int>(args.q.sizes[2]),
      .v_size = static_cast<int>(args.v.sizes[2]),
      .sequences = static_cast<int>(args.seq_offsets.sizes[0] - 1),
      .q = head_rows(args.q, backend, call),
      .k = head_rows(args.k, backend, call),
      .v = head_rows(args.v, backend, call),
      .seq_offsets = integers_of(args.seq_offsets),
      .out = call.output("out", args.out, args.q.dtype, "[total, H, Dv]", args.v.sizes).address,
      .alpha = args.alpha,
      .scale = args.scale.value_or(default_scale),
      .visibility = {.causal = args.causal}};
  if (problem.rows == 0 || problem.heads == 0) return;
  if constexpr (kCudaBuilt) {
    if (backend == Backend::sm90) return sm90::run(problem, call);
    if (backend == Backend::cuda) return cuda::run(problem, call);
  }
  reference::run(problem, call);
}

}  // namespace hyperfuse::hstu
