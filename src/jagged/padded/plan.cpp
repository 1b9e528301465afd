// Checks and dispatch of `to_padded` and `from_padded`.
#include <algorithm>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "jagged/padded/arguments.hpp"
#include "jagged/padded/params.hpp"

namespace hyperfuse::jagged {

namespace {

[[noreturn]] void reject_padded_offsets(const BadValue& found) {
  reject_offsets("offsets", "values", found);
}

// The source's first `axes` number its rows.
PaddedParams inputs_of(std::string_view argument, const Input& given, int axes,
                       const Input& offsets, Call& call) {
  call.run_on(given.device);
  PaddedParams params;
  const Input source = source_rows(argument, given, axes, params, call);
  params.reject = reject_padded_offsets;
  params.pads = axes == 1;
  params.sequences = count_sequences("offsets", offsets, given.device);
  params.offsets = integers_of("offsets", offsets, given.device, "[B + 1]", params.sequences + 1);
  params.source = static_cast<const std::byte*>(source.data);
  params.sequence_stride = stride_of(source, 0) * size_of(source.dtype);
  params.row_stride = stride_of(source, axes - 1) * size_of(source.dtype);
  return params;
}

}  // namespace

void plan(const ToPaddedArgs& args, Call& call) {
  const Input& values = args.values;
  PaddedParams params = inputs_of("values", values, 1, args.offsets, call);
  check_range("max_len", args.max_len, 0, kMaxRows / std::max(params.sequences, 1));
  params.max_len = args.max_len;
  params.total = values.sizes[0];
  if (const std::optional<Input>& fill = args.fill) {
    const Shape& sizes = fill->sizes;
    Check("fill", *fill, call.device())
        .dtype({values.dtype})
        .shape_if(sizes.size() < values.sizes.size() &&
                      std::equal(sizes.rbegin(), sizes.rend(), values.sizes.rbegin()),
                  "[], or that of the last axes of values");
    params.fill = call.contiguous(*fill, values.dtype).as<std::byte>();
    params.fill_bytes = element_count(sizes) * size_of(values.dtype);
  }
  Shape sizes = values.sizes;
  sizes[0] = args.max_len;
  sizes.insert(sizes.begin(), params.sequences);
  params.result =
      call.output("padded", args.padded, values.dtype, "[B, max_len, ...]", sizes).as<std::byte>();
  copy_rows(params, call);
}

void plan(const FromPaddedArgs& args, Call& call) {
  const Input& padded = args.padded;
  PaddedParams params = inputs_of("padded", padded, 2, args.offsets, call);
  Check("offsets", args.offsets, call.device()).shape("[B + 1]", {padded.sizes[0] + 1});
  check_range("total", args.total, 0, kMaxRows);
  params.max_len = padded.sizes[1];
  params.total = args.total;
  Shape sizes(padded.sizes.begin() + 1, padded.sizes.end());
  sizes[0] = args.total;
  params.result =
      call.output("values", args.values, padded.dtype, "[total, ...]", sizes).as<std::byte>();
  copy_rows(params, call);
}

}  // namespace hyperfuse::jagged
