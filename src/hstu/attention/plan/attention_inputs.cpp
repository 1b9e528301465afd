#include "hstu/attention/plan/attention_inputs.hpp"

#include <algorithm>
#include <string>

#include "core/check.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "hstu/attention/arguments.hpp"

namespace hyperfuse::hstu {
namespace {

bool has_head_size(const Shape& sizes) {
  return sizes.size() == 3 && sizes[2] >= 1 && sizes[2] <= kMaxHeadSize;
}

std::int64_t most_per_head(const Input& q) {
  return kMaxCount / std::max<std::int64_t>(q.sizes[1], 1);
}

void check_rows(const AttentionArgs& args) {
  const Input& q = args.q;
  const Check q_check("q", q, q.device);
  q_check.floating().shape_if(has_head_size(q.sizes), "[total, H, Dqk] with Dqk from 1 to 256");
  const std::int64_t most = most_per_head(q);
  constexpr std::string_view kLimit = "[total, H, Dqk] with total H at most 2^30";
  q_check.shape_if(q.sizes[0] <= most && most > 0, kLimit);
  const std::int64_t keys = args.q_offsets && !args.k.sizes.empty() ? args.k.sizes[0] : q.sizes[0];
  const std::int64_t heads = q.sizes[1];
  const std::int64_t given = args.k.sizes.size() == 3 ? args.k.sizes[1] : heads;
  const bool divides = given >= 1 && given <= heads && heads % given == 0;
  const std::int64_t kv_heads = divides ? given : heads;
  Check("k", args.k, q.device)
      .dtype({q.dtype})
      .shape("[total, H or a divisor of it, Dqk]", {keys, kv_heads, q.sizes[2]})
      .shape_if(keys <= most, kLimit);
  const Check v_check("v", args.v, q.device);
  v_check.dtype({q.dtype}).shape_if(has_head_size(args.v.sizes),
                                    "[total, Hk, Dv] with Dv from 1 to 256");
  v_check.shape("[total, Hk, Dv]", {keys, kv_heads, args.v.sizes[2]});
}

Batch batch_of(const AttentionArgs& args, std::string_view offsets_name) {
  const Device device = args.q.device;
  const Shape& offsets = args.seq_offsets.sizes;
  Check(offsets_name, args.seq_offsets, device)
      .shape_if(offsets.size() == 1 && offsets[0] >= 1 && offsets[0] - 1 <= most_per_head(args.q),
                "[B + 1] with B H from 0 to 2^30");
  if (args.num_contexts && args.contextual_seq_len != 0) {
    reject("num_contexts", "none, since there is a contextual_seq_len", "a tensor");
  }
  if (args.q_lengths && !args.q_offsets) {
    reject("q_offsets", "a tensor, since there are q_lengths", "none");
  }
  const std::int64_t count = offsets[0] - 1;
  return {
      .sequences = static_cast<int>(count),
      .key_rows = static_cast<int>(args.k.sizes[0]),
      .query_rows = static_cast<int>(args.q.sizes[0]),
      .longest = args.bias || args.mask ? args.max_seq_len : kMaxCount,
      .seq_offsets = integers_of(offsets_name, args.seq_offsets, device, "[B + 1]", count + 1),
      .q_offsets = integers_of("q_offsets", args.q_offsets, device, "[B + 1]", count + 1),
      .seq_lengths = integers_of("seq_lengths", args.seq_lengths, device, "[B]", count),
      .num_targets = integers_of("num_targets", args.num_targets, device, "[B]", count),
      .q_lengths = integers_of("q_lengths", args.q_lengths, device, "[B]", count),
      .num_contexts = integers_of("num_contexts", args.num_contexts, device, "[B]", count),
      .needs_own_key = args.bias || args.mask ||
                       (args.relative_bias.time_weights && !args.relative_bias.query_timestamps)};
}

KeyRanges key_ranges_of(const AttentionArgs& args) {
  if (!args.key_ranges) return {};
  const Input& given = *args.key_ranges;
  const Shape& sizes = given.sizes;
  const Check check("key_ranges", given, args.q.device);
  check.dtype({DType::int32, DType::int64})
      .shape_if(sizes.size() == 3 && sizes[1] >= 1 && sizes[1] <= kMaxKeyRanges,
                "[rows of q, R, 2] with R from 1 to 8");
  check.shape("[rows of q, R, 2]", {args.q.sizes[0], sizes[1], 2});
  return {.count = static_cast<int>(sizes[1]),
          .bounds = {given.data, stride_of(given, 2), given.dtype == DType::int64},
          .row_stride = stride_of(given, 0),
          .range_stride = stride_of(given, 1)};
}

Scale scale_of(const AttentionArgs& args) {
  // An empty batch may have max_seq_len = 0, since nothing is divided by it.
  const bool divides = !args.scale && !args.scale_tensor && args.q.sizes[0] > 0;
  check_at_least("max_seq_len", args.max_seq_len, divides ? 1 : 0);
  if (!args.scale_tensor) {
    if (args.scale) check_finite("scale", *args.scale);
    const auto longest = static_cast<double>(std::max<std::int64_t>(args.max_seq_len, 1));
    return {.number = Scalar(args.scale.value_or(1 / longest))};
  }
  if (args.scale) reject("scale", "a number or a tensor", "both");
  const Input& tensor = *args.scale_tensor;
  const bool single = element_count(tensor.sizes) == 1;
  const Shape rows{args.q.sizes[0]};
  Check("scale", tensor, args.q.device)
      .dtype({DType::float32})
      .shape_if(single || tensor.sizes == rows, "[1], or [rows of q] = " + to_string(rows));
  return {.number = {},
          .values = static_cast<const float*>(tensor.data),
          .stride = single ? 0 : stride_of(tensor, 0)};
}

DenseMatrices dense_matrices_of(std::string_view argument, const std::optional<Input>& given,
                                const AttentionArgs& args, bool may_be_bool) {
  if (!given) return {};
  const Shape& sizes = given->sizes;
  const Shape whole{args.seq_offsets.sizes[0] - 1, args.q.sizes[1], args.max_seq_len,
                    args.max_seq_len};
  const auto fits = [&](int axis) {
    return sizes[axis] == whole[axis] || (axis < 2 && sizes[axis] == 1);
  };
  const Check check(argument, *given, args.q.device);
  if (!may_be_bool) {
    check.floating();
  } else if (given->dtype != DType::float64 || given->device.kind != DeviceKind::cpu) {
    check.dtype({DType::boolean, DType::bfloat16, DType::float16, DType::float32});
  }
  check.shape_if(sizes.size() == 4 && fits(0) && fits(1) && fits(2) && fits(3),
                 "[B or 1, H or 1, max_seq_len, max_seq_len] within " + to_string(whole));
  const auto stride = [&](int axis) { return sizes[axis] == 1 ? 0 : stride_of(*given, axis); };
  return {given->data, given->dtype, stride(0), stride(1), stride(2), stride(3)};
}

Weights weights_of(std::string_view argument, const std::optional<Input>& given,
                   bool (*suits)(std::int64_t count), std::string_view expected, Call& call) {
  if (!given) return {};
  Check(argument, *given, call.device())
      .floating()
      .shape_if(given->sizes.size() == 1 && suits(given->sizes[0]), expected);
  return {.values = call.on_gpu() && is_contiguous(*given)
                        ? InputPtr{given->data}
                        : call.contiguous(*given, call.on_gpu() ? given->dtype : DType::float64),
          .count = static_cast<int>(given->sizes[0]),
          .dtype = given->dtype};
}

RelativeBiasParams relative_of(const AttentionArgs& args, Call& call) {
  const RelativeBias& given = args.relative_bias;
  if (given.time_weights && !given.timestamps) {
    reject("timestamps", "a tensor, since there are time_weights", "none");
  }
  return {.time = weights_of(
              "time_weights", given.time_weights,
              [](std::int64_t count) { return count >= 1 && count <= kMaxLastBucket + 1; },
              "[K + 1] with K from 0 to 1024", call),
          .position = weights_of(
              "position_weights", given.position_weights,
              [](std::int64_t count) { return count % 2 == 1 && count / 2 < kMaxPositions; },
              "[2 P - 1] with P from 1 to 2^24", call),
          .timestamps = times_of("timestamps", given.timestamps, call.device(), "[rows of k]",
                                 args.k.sizes[0]),
          .query_timestamps = times_of("query_timestamps", given.query_timestamps, call.device(),
                                       "[rows of q]", args.q.sizes[0])};
}

}  // namespace

HeadRows head_rows(const Input& tensor, Call& call, bool has_pages) {
  if (element_count(tensor.sizes) == 0) return {};
  const std::int64_t width = tensor.sizes[2];
  const int per_unit = kAlignment / size_of(tensor.dtype);
  // The stride of an axis of size 1 is arbitrary.
  const auto stride = [&](int axis) {
    return tensor.sizes[axis] > 1 ? stride_of(tensor, axis) : round_up(width, per_unit);
  };
  const auto suits_gpu = [&](int axis) {
    return stride(axis) > 0 && stride(axis) < (std::int64_t{1} << 32U) &&
           stride(axis) % per_unit == 0;
  };
  const bool takes_any = !call.on_gpu() || (tensor.dtype == DType::float32 && !has_pages);
  const bool readable = takes_any || (is_aligned(tensor.data) && suits_gpu(0) && suits_gpu(1));
  if (readable && (width == 1 || stride(2) == 1)) return {tensor.data, stride(0), stride(1)};
  const std::int64_t pitch = call.aligned_width(tensor);
  return {call.aligned_rows(tensor).address, tensor.sizes[1] * pitch, pitch};
}

AttentionParams problem_of(const AttentionArgs& args, Call& call, bool has_pages) {
  check_rows(args);
  const Batch batch = batch_of(args, has_pages ? "q_offsets" : "seq_offsets");
  call.run_on(args.q.device);
  const auto heads = static_cast<int>(args.q.sizes[1]);
  const auto kv_heads = static_cast<int>(args.k.sizes[1]);
  AttentionParams problem{.dtype = args.q.dtype,
                          .heads = heads,
                          .kv_heads = kv_heads,
                          .qk_size = static_cast<int>(args.q.sizes[2]),
                          .v_size = static_cast<int>(args.v.sizes[2]),
                          .heads_per_kv_head = FastDivmod(heads > 0 ? heads / kv_heads : 1),
                          .batch = batch,
                          .masks = {},
                          .q = head_rows(args.q, call, has_pages),
                          .k = head_rows(args.k, call, has_pages),
                          .v = head_rows(args.v, call, has_pages),
                          .alpha = {},
                          .scale = scale_of(args),
                          .bias = dense_matrices_of("bias", args.bias, args, false),
                          .mask = dense_matrices_of("mask", args.mask, args, true),
                          .relative = relative_of(args, call),
                          .key_ranges = key_ranges_of(args),
                          .allows_tf32 = call.allows_tf32()};
  table::load_settings(kAttentionArguments, args, problem);
  if (args.num_targets && args.relative_bias.position_weights) {
    problem.relative.target_group = problem.masks.target_group;
  }
  return problem;
}

}  // namespace hyperfuse::hstu
