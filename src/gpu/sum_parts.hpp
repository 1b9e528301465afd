// Adds up what several blocks wrote, in a fixed order: what atomics would do, but repeatably.
#pragma once

#include <cstdint>

#include "core/call.hpp"

namespace hyperfuse::gpu {

// `count` neighbouring entries of each part, summed into `target [sets, count]`.
struct Segment {
  Out target = {};
  std::int64_t first = 0;
  std::int64_t count = 0;
};

struct Parts {
  const float* values;  // [sets, parts, stride]
  std::int64_t sets, parts, stride;
};

void sum_parts(const Parts& parts, Segment one, Segment other, Call& call);

// Room for `parts` parts of `target [sets, count]`. If there is only one, that is the target
// itself.
class PartialSums {
 public:
  PartialSums(Out target, std::int64_t sets, std::int64_t parts, std::int64_t count, Call& call)
      : target_(target),
        values_(parts == 1 || !target ? target.as<float>()
                                      : call.scratch<float>(sets * parts * count)),
        parts_{values_, sets, parts, count} {}

  float* values() const { return values_; }

  // To be called once the kernel that fills them is queued.
  void sum(Call& call) const {
    if (parts_.parts > 1 && target_) sum_parts(parts_, {target_, 0, parts_.stride}, {}, call);
  }

 private:
  Out target_;
  float* values_;
  Parts parts_;
};

}  // namespace hyperfuse::gpu
