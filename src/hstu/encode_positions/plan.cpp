// Checks and dispatch of `encode_positions` and its backward.
#include <string>

#include "core/outputs.hpp"
#include "hstu/common/dropout.hpp"
#include "hstu/encode_positions/arguments.hpp"
#include "hstu/encode_positions/params.hpp"

namespace hyperfuse::hstu {
namespace {

constexpr std::string_view kRowAxes = "[total, dim]";
constexpr int kMaxTableRows = 1 << 24;  // fp32 holds every bucket.

EventTimes event_times_of(std::string_view argument, const std::optional<Input>& vector,
                          Device device, std::string_view axes, std::int64_t count) {
  if (!vector) return {};
  Check(argument, *vector, device)
      .dtype({DType::int32, DType::int64, DType::float32, DType::float64})
      .shape(axes, {count});
  return {{vector->data, stride_of(*vector, 0), vector->dtype}};
}

int rows_of_table(std::string_view argument, const Input& table, DType dtype, const Input& x) {
  const Shape& sizes = table.sizes;
  const Check check(argument, table, x.device);
  check.floating().dtype({dtype}).shape_if(
      sizes.size() == 2 && sizes[0] >= 1 && sizes[0] <= kMaxTableRows,
      "[rows, dim] with rows from 1 to 2^24");
  check.shape("[rows, dim]", {sizes[0], x.sizes[1]});
  return static_cast<int>(sizes[0]);
}

// The two formulas have different arguments.
void check_form(const EncodePositionsArgs& args) {
  if (args.time_weights) {
    if (!args.timestamps) reject("timestamps", "a tensor, since there are time_weights", "none");
    if (args.start) reject("start", "none, since there are time_weights", "a tensor");
    return;
  }
  if (args.timestamps) reject("time_weights", "a tensor, since there are timestamps", "none");
  if (args.query_times) reject("time_weights", "a tensor, since there are query_times", "none");
  if (args.contextual_seq_len != 0) {
    reject("contextual_seq_len", "0, since there are no time_weights",
           std::to_string(args.contextual_seq_len));
  }
}

Positions positions_of(const EncodePositionsArgs& args, const Input& x) {
  const Device device = x.device;
  const DType dtype = args.position_weights.dtype;
  check_at_least("contextual_seq_len", args.contextual_seq_len, 0);
  check_range("time_bucket", static_cast<int>(args.time_bucket), 0, 1);
  check_form(args);
  const int count = count_sequences("seq_offsets", args.seq_offsets, device);
  return {
      .rows = x.sizes[0],
      .sequences = count,
      .seq_offsets = integers_of("seq_offsets", args.seq_offsets, device, "[B + 1]", count + 1),
      .num_targets = integers_of("num_targets", args.num_targets, device, "[B]", count),
      .start = integers_of("start", args.start, device, "[B]", count),
      .rows_of_target = args.interleave_targets ? 2 : 1,
      .context = clamp_position(args.contextual_seq_len),
      .positions = rows_of_table("position_weights", args.position_weights, dtype, x),
      .buckets =
          args.time_weights ? rows_of_table("time_weights", *args.time_weights, dtype, x) : 0,
      .timestamps = event_times_of("timestamps", args.timestamps, device, "[total]", x.sizes[0]),
      .query_times = event_times_of("query_times", args.query_times, device, "[B]", count),
      .time_unit = static_cast<float>(check_positive("time_unit", args.time_unit)),
      .time_bucket = args.time_bucket};
}

void check_values(const Positions& positions) {
  BadValue found;
  for (int index = 0; !found && index < positions.sequences; ++index)
    found = positions.bad_sequence(index);
  for (std::int64_t row = 0; !found && positions.timestamps.has_fractions() && row < positions.rows;
       ++row)
    positions.of_row(row, found);
  if (found) reject_position(found);
}

// `x` is the forward's, or the gradient of its result.
EncodeParams params_of(const EncodePositionsArgs& args, std::string_view argument, const Input& x,
                       Call& call) {
  const Shape& sizes = x.sizes;
  Check(argument, x, x.device)
      .floating()
      .shape_if(sizes.size() == 2 && sizes[0] <= kMaxCount && sizes[1] >= 1 &&
                    sizes[1] <= kMaxEncodedWidth,
                "[total, dim] with total at most 2^30 and dim from 1 to 4096");
  call.run_on(x.device);
  const EncodeParams params{.positions = positions_of(args, x),
                            .width = static_cast<int>(sizes[1]),
                            .dtype = x.dtype,
                            .alpha = check_finite("alpha", args.alpha),
                            .dropout = dropout_of(args.dropout, args.seed, x.device),
                            .x = call.rows(x)};
  if (!call.on_gpu())
    call.enqueue([positions = params.positions](void* /*stream*/) { check_values(positions); });
  return params;
}

}  // namespace

void reject_position(const BadValue& found) {
  const auto kind = static_cast<BadPosition>(found.kind);
  if (kind == BadPosition::offsets) reject_offsets("seq_offsets", "x", found);
  const std::string at = " at index " + std::to_string(found.index);
  if (kind == BadPosition::targets) {
    reject("num_targets", "0 to the " + std::to_string(found.limit) + " that the sequence holds",
           std::to_string(found.got) + at);
  }
  if (kind == BadPosition::start) reject("start", "at least 0", std::to_string(found.got) + at);
  reject(kind == BadPosition::timestamp ? "timestamps" : "query_times", "finite values",
         std::to_string(found.real) + at);
}

void plan(const EncodePositionsArgs& args, Call& call) {
  EncodeParams params = params_of(args, "x", args.x, call);
  call.choose(choose_general_kernel("encode_positions", params.dtype, call.limit()));
  params.table_dtype = args.position_weights.dtype == params.dtype ? params.dtype : DType::float32;
  if (call.backend() == Backend::reference) params.table_dtype = DType::float64;
  params.position_weights = call.contiguous(args.position_weights, params.table_dtype);
  if (args.time_weights)
    params.time_weights = call.contiguous(*args.time_weights, params.table_dtype);
  params.result = contiguous_output("out", args.out, params.dtype, kRowAxes, args.x.sizes, call);
  dispatch(params, call);
  call.enqueue_gpu_check();
}

void plan(const EncodePositionsBackwardArgs& args, Call& call) {
  const EncodePositionsArgs& forward = args.forward;
  EncodeParams rows = params_of(forward, "grad_out", args.grad_out, call);
  rows.result =
      contiguous_output("grad_x", args.grad_x, rows.dtype, kRowAxes, args.grad_out.sizes, call);
  choose_and_dispatch("encode_positions_backward", rows, rows.dtype, call);
  rows.table_dtype = forward.position_weights.dtype;
  const bool is_empty = rows.positions.rows == 0;
  const TableGradientsParams tables{
      rows,
      optional_gradient("grad_position_weights", args.grad_position_weights,
                        forward.position_weights, is_empty, call),
      optional_gradient("grad_time_weights", args.grad_time_weights, forward.time_weights, is_empty,
                        call)};
  if (tables.keys() > 0 && !is_empty) dispatch(tables, call);
}

}  // namespace hyperfuse::hstu
