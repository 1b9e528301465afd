// The relative bias of a checked attention call.
#pragma once

#include <cstdint>

#include "core/fast_divmod.hpp"
#include "core/pointer.hpp"
#include "hstu/attention/formulas/seqlen.hpp"
#include "hstu/common/buckets.hpp"
#include "hstu/common/timestamps.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMaxPositions = 1 << 24;  // P

// A term's weights: contiguous, of `dtype` on the GPU and double on the CPU. Null if it is absent.
struct Weights {
  InputPtr values = {};
  int count = 0;
  OutputPtr gradient = {};  // Null if it is not wanted.
  DType dtype = DType::float32;
};

struct RelativeBiasParams {
  Weights time = {}, position = {};
  TimeVector timestamps = {}, query_timestamps = {};
  double bucket_divisor = 0;
  FastDivmod target_group = {};  // Its size, if that changes any position term; otherwise 1.

  HF_HOST_DEVICE explicit operator bool() const { return time.values || position.values; }

  // Only those can be bad values.
  HF_HOST_DEVICE bool has_floating_times() const {
    return time.values && (timestamps.is_floating() || query_timestamps.is_floating());
  }

  Buckets buckets() const {
    return time.values ? Buckets::memoised(time.count - 1, bucket_divisor) : Buckets();
  }

  std::int64_t time_of_query(const Sequence& sequence, int position) const {
    return query_timestamps ? query_timestamps[sequence.q_row_offset + position]
                            : timestamps[sequence.k_row_offset + position];
  }

  // P - 1: the furthest distance that has its own weight, and the index of distance 0.
  HF_HOST_DEVICE int reach() const { return position.count / 2; }

  HF_HOST_DEVICE int position_index(int key_minus_query) const {
    return reach() + smaller(larger(key_minus_query, -reach()), reach());
  }

  HF_HOST_DEVICE bool has_target_groups() const { return target_group.divisor() > 1; }

  // Every group of targets starts right after the history, at this position. Without groups,
  // distances take all later positions as this one. If that changes nothing, it is the last
  // possible position, whose distance from a negative one still fits.
  HF_HOST_DEVICE int last_position(const Sequence& sequence) const {
    return position.values && sequence.targets > 1 ? sequence.length - sequence.targets
                                                   : static_cast<int>(kMaxCount - 1);
  }

  // Where an item stands for distances. `last` is `last_position`.
  HF_HOST_DEVICE int position_of(int item, int last) const {
    return item <= last ? item : last + target_group.remainder(item - last);
  }

  HF_HOST_DEVICE int position_index(const Sequence& sequence, int query, int key) const {
    const int last = last_position(sequence);
    return position_index(position_of(key, last) - position_of(query, last));
  }
};

}  // namespace hyperfuse::hstu
