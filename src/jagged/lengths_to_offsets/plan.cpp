// Checks and dispatch of `lengths_to_offsets`.
#include <string>

#include "jagged/lengths_to_offsets/arguments.hpp"
#include "jagged/lengths_to_offsets/params.hpp"

namespace hyperfuse::jagged {

void reject_length(const BadValue& found) {
  const std::string got = std::to_string(found.got) + " at index " + std::to_string(found.index);
  if (found.kind == static_cast<int>(BadLength::out_of_range)) reject("lengths", "0 to 2^30", got);
  reject("lengths", "a sum that int32 holds, or else int64 lengths", "a sum of " + got);
}

void plan(const LengthsToOffsetsArgs& args, Call& call) {
  const Input& lengths = args.lengths;
  Check("lengths", lengths, lengths.device)
      .shape_if(lengths.sizes.size() == 1 && lengths.sizes[0] < kMaxCount, "[B] with B below 2^30");
  const std::int64_t count = lengths.sizes[0];
  const Integers checked = integers_of("lengths", lengths, lengths.device, "[B]", count);
  call.run_on(lengths.device);
  const OffsetsParams params{
      static_cast<int>(count), checked,
      call.output("offsets", args.offsets, lengths.dtype, "[B + 1]", {count + 1})};
  choose_and_dispatch("prefix_sum", params, lengths.dtype, call);
  call.enqueue_gpu_check();
}

}  // namespace hyperfuse::jagged
