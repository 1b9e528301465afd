// Deterministic reduction of the partial results that several blocks wrote.
#pragma once

#include <array>
#include <cstdint>

#include "core/call.hpp"

namespace hyperfuse::gpu {

// `count` neighbouring entries of each part, summed into `target [sets, count]`.
struct Segment {
  OutputPtr target = {};
  std::int64_t first = 0;
  std::int64_t count = 0;
};

struct Parts {
  const float* values;  // [sets, parts, stride]
  std::int64_t sets, parts, stride;
};

// Into two targets. Many parts are reduced by several threads, in a tree.
void sum_parts(const Parts& parts, Segment one, Segment other, Call& call,
               DType dtype = DType::float32);

// Several calls of `sum_parts` into float32, in one kernel.
class PendingSums {
 public:
  static constexpr int kCapacity = 5;

  struct Sum {
    Parts parts = {};
    Segment one, other;
  };

  void add(const Parts& parts, Segment one, Segment other) {
    sums_.at(count_++) = {parts, one, other};
  }

  // To be called once the kernels that fill the parts are queued.
  void enqueue(Call& call) const;

 private:
  std::array<Sum, kCapacity> sums_;
  int count_ = 0;
};

// Whole parts, first to last, into `target [sets, stride]` of `dtype`.
void sum_parts_in_order(const Parts& parts, OutputPtr target, DType dtype, Call& call);

// Scratch for `parts` partial results of `target [sets, count]`. A single part is written straight
// to the target.
class PartialSums {
 public:
  PartialSums(OutputPtr target, std::int64_t sets, std::int64_t parts, std::int64_t count,
              Call& call)
      : target_(target),
        values_(parts == 1 || !target ? target.as<float>()
                                      : call.scratch<float>(sets * parts * count)),
        parts_{values_, sets, parts, count} {}

  float* values() const { return values_; }

  // To be called once the kernel that fills them is queued.
  void sum(Call& call) const {
    if (parts_.parts > 1 && target_) sum_parts(parts_, {target_, 0, parts_.stride}, {}, call);
  }

  void add_to(PendingSums& sums) const {
    if (parts_.parts > 1 && target_) sums.add(parts_, {target_, 0, parts_.stride}, {});
  }

 private:
  OutputPtr target_;
  float* values_;
  Parts parts_;
};

}  // namespace hyperfuse::gpu
