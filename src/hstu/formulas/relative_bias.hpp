// The relative bias of a checked attention call.
#pragma once

#include <cstdint>

#include "core/pointer.hpp"
#include "hstu/formulas/buckets.hpp"
#include "hstu/formulas/seqlen.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMaxPositions = 1 << 24;  // P

// A term's weights: contiguous, fp32 on the GPU and double on the CPU. Null if it is absent.
struct Weights {
  InputPtr values = {};
  int count = 0;
  OutputPtr gradient = {};  // Null if it is not wanted.
  DType dtype = DType::float32;
};

struct RelativeBiasParams {
  Weights time = {}, position = {};
  Integers timestamps = {}, query_timestamps = {};
  double bucket_divisor = 0;

  HF_HOST_DEVICE explicit operator bool() const { return time.values || position.values; }

  Buckets buckets() const {
    return time.values ? Buckets(time.count - 1, bucket_divisor) : Buckets();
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
};

}  // namespace hyperfuse::hstu
