// Checks and dispatch of the cache's rows.
#include <functional>

#include "core/check.hpp"
#include "core/host_values.hpp"
#include "core/layout.hpp"
#include "hstu/cache_rows/arguments.hpp"
#include "hstu/cache_rows/params.hpp"

namespace hyperfuse::hstu {
namespace {

void check_values(CacheRowsParams problem, Device device, void* stream) {
  if (!may_check_values(device, stream)) return;
  HostValues host(device, stream);
  host.fetch(problem.seq_offsets, problem.sequences + 1);
  host.fetch(problem.lengths, problem.sequences);
  host.fetch(problem.num_targets, problem.sequences);
  for (TimeVector* times : {&problem.timestamps, &problem.query_timestamps}) {
    if (times->is_floating()) host.fetch(*times, DType::float64, problem.rows);
  }
  host.fetch(problem.earlier_lengths, problem.sequences);

  for (int i = 0; i < problem.sequences; ++i)
    reject_if(bad_offsets(Bad::offsets_of_x, problem.seq_offsets, i, problem.rows));
  const bool is_stale = device.kind == DeviceKind::cpu && problem.checksum != nullptr &&
                        !matches(static_cast<std::int64_t>(sum_of_parts(problem.writer)),
                                 static_cast<std::int64_t>(sum_of_parts(problem.checksum)));
  for (int i = 0; i < problem.sequences; ++i) reject_if(problem.bad_slot(i, is_stale));
}

}  // namespace

void plan(const CacheRowsArgs& args, Call& call) {
  const Device device = args.lengths.device;
  const Shape& sizes = args.lengths.sizes;
  Check("cache", args.lengths, device)
      .shape_if(sizes.size() == 1 && sizes[0] >= 1 && sizes[0] <= kMaxCount,
                "[B] of its lengths, with B from 1 to 2^30");
  const std::int64_t count = sizes[0];
  check_range("capacity", args.capacity, 1, kMaxCount);
  check_range("rows", args.rows, 0, kMaxCount);
  check_range("lookahead", args.lookahead, 0, static_cast<int>(Lookahead::all_later_rows));
  call.run_on(device);
  const auto result = [&](std::string_view name, const Output& member, std::int64_t size) {
    return call.output(name, member, DType::int64, "", {size}).as<std::int64_t>();
  };
  const auto parts = [&](std::string_view name, const std::optional<Input>& given) {
    if (!args.checksum || !args.writer) return static_cast<const std::int64_t*>(nullptr);
    Check(name, *given, device)
        .dtype({DType::int64})
        .shape_if(given->sizes == Shape{kChecksumParts} && is_contiguous(*given), "[128]");
    return static_cast<const std::int64_t*>(given->data);
  };
  const CacheRowsParams problem{
      .sequences = static_cast<int>(count),
      .rows = args.rows,
      .capacity = args.capacity,
      .longest = args.longest,
      .lengths = integers_of("cache", args.lengths, device, "[B]", count),
      .seq_offsets = integers_of("seq_offsets", args.seq_offsets, device,
                                 "[the cache's sequences + 1]", count + 1),
      .num_targets = integers_of("num_targets", args.num_targets, device, "[B]", count),
      .timestamps = times_of("timestamps", args.timestamps, device, "[rows of x]", args.rows),
      .query_timestamps =
          times_of("query_timestamps", args.query_timestamps, device, "[rows of x]", args.rows),
      .cache_rows = result("cache_rows", args.cache_rows, args.rows),
      .seq_lengths = result("seq_lengths", args.seq_lengths, count),
      .kept_lengths = result("kept_lengths", args.kept_lengths, count),
      .times = args.timestamps ? result("times", args.times, args.rows) : nullptr,
      .checksum = parts("checksum", args.checksum),
      .writer = parts("writer", args.writer),
      .earlier_lengths = integers_of("earlier_lengths", args.earlier_lengths, device, "[B]", count),
      .lookahead = static_cast<Lookahead>(args.lookahead)};
  call.enqueue(std::bind_front(check_values, problem, device));
  call.choose(
      {.backend = call.on_gpu() ? Backend::cuda : Backend::reference, .kernel = "cache_rows"});
  if (!call.on_gpu()) return reference::run(problem, call);
  if constexpr (kCudaBuilt) sm80::run(problem, call);
  call.enqueue_gpu_check();
}

}  // namespace hyperfuse::hstu
