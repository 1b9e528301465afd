// Checks and dispatch of `target_rows`, and of the step that moves those rows.
#include <algorithm>
#include <string>

#include "hstu/target_rows/arguments.hpp"
#include "hstu/target_rows/params.hpp"

namespace hyperfuse::hstu {
namespace {

void run_kernel(std::string_view kernel, const auto& params, Call& call) {
  call.choose({call.on_gpu() ? Backend::cuda : Backend::reference, kernel});
  if (!call.on_gpu()) return reference::run(params, call);
  if constexpr (kCudaBuilt) sm80::run(params, call);
}

}  // namespace

void reject_targets(const BadValue& found) {
  using std::to_string;
  const auto kind = static_cast<BadTargets>(found.kind);
  if (kind == BadTargets::offsets) reject_offsets("seq_offsets", "x", found);
  if (kind == BadTargets::sum)
    reject("targets_only", "the sum of num_targets, " + to_string(found.limit),
           to_string(found.got));
  const bool is_length = kind == BadTargets::length;
  reject(is_length ? "seq_lengths" : "num_targets",
         "0 to the " + to_string(found.limit) + " rows of the " + (is_length ? "slot" : "sequence"),
         to_string(found.got) + " at index " + to_string(found.index));
}

void plan(const TargetRowsArgs& args, Call& call) {
  const Device device = args.seq_offsets.device;
  const int count = count_sequences("seq_offsets", args.seq_offsets, device);
  check_range("targets_only", args.targets_only, 0, std::min(args.total, kMaxCount));
  call.run_on(device);
  const TargetRowsParams params{
      count,
      args.total,
      args.targets_only,
      integers_of("seq_offsets", args.seq_offsets, device, "[B + 1]", count + 1),
      integers_of("seq_lengths", args.seq_lengths, device, "[B]", count),
      integers_of("num_targets", args.num_targets, device, "[B]", count),
      integers_of("target_ends", args.target_ends, device, "[B]", count),
      call.output("q_offsets", args.q_offsets, DType::int64, "[B + 1]", {count + 1})
          .as<std::int64_t>(),
      call.output("rows", args.rows, DType::int64, "[targets_only]", {args.targets_only})
          .as<std::int64_t>()};
  run_kernel("target_rows", params, call);
  call.enqueue_gpu_check();
}

void plan(const MoveRows& args, Call& call) {
  const Input& from = args.from;
  const std::int64_t count = (args.adds ? from.sizes : args.to.sizes)[0];
  call.run_on(from.device);
  const MoveRowsParams params{
      .count = count,
      .total = (args.adds ? args.to.sizes : from.sizes)[0],
      .width = from.sizes[1],
      .dtype = from.dtype,
      .adds = args.adds,
      .rows = integers_of("target_rows", args.rows, from.device, "[targets]", count),
      .from = call.rows(from),
      .to = {{args.to.data}, from.sizes[1]}};
  if (count > 0) run_kernel("move_rows", params, call);
}

}  // namespace hyperfuse::hstu
