// Checks and dispatch of `concat` and `split`.
#include <algorithm>
#include <span>
#include <string>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "jagged/concat/arguments.hpp"
#include "jagged/concat/params.hpp"

namespace hyperfuse::jagged {
namespace {

using AllOffsets = std::array<PartOffsets, kMaxParts>;

std::string entry(const std::string& list, int i) { return list + "[" + std::to_string(i) + "]"; }

[[noreturn]] void reject_part_offsets(const BadValue& found) {
  reject_offsets(entry("part_offsets", found.kind - 1), "that part", found);
}

void start(PartsParams& params, std::int64_t count, Device device, Call& call) {
  params.count = check_between<1, kMaxParts>("count", count);
  params.reject = reject_part_offsets;
  call.run_on(device);
}

// The first offsets decide, or else the first part that has a length.
int count_sequences_of(const AllOffsets& given, const PartsParams& params, Device device) {
  for (int i = 0; i < params.count; ++i) {
    if (const std::optional<Input>& offsets = given.at(i).offsets)
      return count_sequences(entry("part_offsets", i), *offsets, device);
  }
  for (int i = 0; i < params.count; ++i) {
    if (const std::int64_t length = given.at(i).length; length > 0)
      return clamp_position(params.parts[i].rows / length);
  }
  return 0;
}

// The parts' rows must be set. They come from the argument `rows_list`.
void add_offsets(const AllOffsets& given, const std::string& rows_list, PartsParams& params,
                 Device device) {
  const int sequences = params.sequences = count_sequences_of(given, params, device);
  for (int i = 0; i < params.count; ++i) {
    Part& part = params.parts[i];
    const std::string name = entry("part_offsets", i);
    part.offsets = integers_of(name, given.at(i).offsets, device, "[B + 1]", sequences + 1);
    part.length = given.at(i).length;
    check_range(name, part.length, 0, part.offsets ? 0 : kMaxCount);
    if (!part.offsets && part.rows != sequences * part.length) {
      reject(entry(rows_list, i),
             std::to_string(part.length) + " rows for each of " + std::to_string(sequences) +
                 " sequences",
             std::to_string(part.rows) + " in all");
    }
    params.whole.rows += part.rows;
  }
}

Part part_of(const Input& source) {
  return {.rows = source.sizes[0],
          .data = static_cast<std::byte*>(const_cast<void*>(source.data)),
          .stride = stride_of(source, 0) * size_of(source.dtype)};
}

Shape with_rows(Shape sizes, std::int64_t rows) {
  sizes[0] = rows;
  return sizes;
}

}  // namespace

void plan(const ConcatArgs& args, Call& call) {
  const Input& first = args.parts[0];
  ConcatParams params;
  start(params, args.count, first.device, call);
  for (int i = 0; i < params.count; ++i) {
    const std::string name = entry("parts", i);
    const Input& given = args.parts.at(i);
    params.parts[i] = part_of(source_rows(name, given, 1, params, call));
    Check(name, given, first.device)
        .dtype({first.dtype})
        .shape("[total, ...]", with_rows(first.sizes, given.sizes[0]));
  }
  add_offsets(args.part_offsets, "parts", params, first.device);
  const std::span parts(params.parts, params.count);
  params.has_wide_offsets =
      std::ranges::any_of(parts, [](const Part& part) { return part.offsets.is_int64; }) ||
      std::ranges::none_of(parts, [](const Part& part) { return static_cast<bool>(part.offsets); });
  if (!params.has_wide_offsets && params.whole.rows > INT32_MAX)
    reject("part_offsets", "int64, since there are 2^31 rows or more", "int32");
  params.whole.data = call.output("values", args.values, first.dtype, "[total, ...]",
                                  with_rows(first.sizes, params.whole.rows))
                          .as<std::byte>();
  params.offsets =
      call.output("offsets", args.offsets, params.has_wide_offsets ? DType::int64 : DType::int32,
                  "[B + 1]", {params.sequences + 1});
  copy_rows(params, call);
}

void plan(const SplitArgs& args, Call& call) {
  const Input& values = args.values;
  SplitParams params;
  start(params, args.count, values.device, call);
  const Part whole = part_of(source_rows("values", values, 1, params, call));
  for (int i = 0; i < params.count; ++i) {
    check_range(entry("totals", i), args.totals.at(i), 0, kMaxRows);
    params.parts[i].rows = args.totals.at(i);
  }
  add_offsets(args.part_offsets, "totals", params, values.device);
  if (params.whole.rows != whole.rows) {
    reject("totals", "a sum of " + std::to_string(whole.rows) + ", the rows of values",
           std::to_string(params.whole.rows));
  }
  params.whole = whole;
  for (int i = 0; i < params.count; ++i) {
    params.parts[i].data = call.output(entry("parts", i), args.parts.at(i), values.dtype,
                                       "[total, ...]", with_rows(values.sizes, args.totals.at(i)))
                               .as<std::byte>();
  }
  copy_rows(params, call);
}

}  // namespace hyperfuse::jagged
