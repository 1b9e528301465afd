// Checks and dispatch of `to_padded` and `from_padded`.
#include <algorithm>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "jagged/padded/arguments.hpp"
#include "jagged/padded/params.hpp"

namespace hyperfuse::jagged {

namespace {

constexpr std::int64_t kMaxRows = std::int64_t{1} << 40U;

// Checks a source whose first `axes` number its rows. It is copied only if its rows are not
// contiguous, or if a stride is negative.
PaddedParams inputs_of(std::string_view argument, Input source, int axes, const Input& offsets,
                       Call& call) {
  const Device device = source.device;
  const Check check(argument, source, device);
  check.shape_if(std::ssize(source.sizes) >= axes,
                 axes == 1 ? "[total, ...]" : "[B, max_len, ...]");
  const int size = size_of(source.dtype);
  const std::int64_t width = element_count({source.sizes.begin() + axes, source.sizes.end()});
  check.shape_if(width <= kMaxCount / size, "with rows of at most 2^30 bytes");
  const int sequences = count_sequences("offsets", offsets, device);
  const Integers checked = integers_of("offsets", offsets, device, "[B + 1]", sequences + 1);
  call.run_on(device);
  if (!is_contiguous(source, axes) || stride_of(source, 0) < 0 || stride_of(source, axes - 1) < 0) {
    source.data = call.contiguous(source, source.dtype).address;
    source.strides.clear();
  }
  return {.pads = axes == 1,
          .sequences = sequences,
          .max_len = 0,
          .total = 0,
          .offsets = checked,
          .row_bytes = width * size,
          .source = static_cast<const std::byte*>(source.data),
          .sequence_stride = stride_of(source, 0) * size,
          .row_stride = stride_of(source, axes - 1) * size,
          .fill = nullptr,
          .fill_bytes = 0,
          .result = nullptr};
}

void run(const PaddedParams& params, Call& call) {
  if (!call.on_gpu()) {
    call.enqueue([params](void* /*stream*/) {
      for (int index = 0; index < params.sequences; ++index) {
        if (const BadValue found = params.bad_sequence(index)) reject_padded_offsets(found);
      }
    });
  }
  // Any type is only bytes here.
  choose_and_dispatch("copy_rows", params, DType::boolean, call);
  call.enqueue_gpu_check();
}

}  // namespace

void reject_padded_offsets(const BadValue& found) { reject_offsets("offsets", "values", found); }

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
  run(params, call);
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
  run(params, call);
}

}  // namespace hyperfuse::jagged
