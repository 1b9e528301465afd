// The relative bias of a checked attention call.
#pragma once

#include <cstdint>

#include "core/pointer.hpp"
#include "gpu/exact_sums.hpp"
#include "hstu/formulas/buckets.hpp"
#include "hstu/formulas/seqlen.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMaxPositions = 1 << 24;  // P

// A term's weights: contiguous, fp32 on the GPU and double on the CPU. Null if it is absent.
struct Weights {
  In values = {};
  int count = 0;
  Out gradient = {};  // If it is wanted.
  DType dtype = DType::float32;
};

struct Relative {
  Weights time = {}, position = {};
  Integers timestamps = {}, query_timestamps = {};
  double bucket_divisor = 0;

  HF_HOST_DEVICE explicit operator bool() const { return time.values || position.values; }

  Buckets buckets() const {
    return time.values ? Buckets(time.count - 1, bucket_divisor) : Buckets();
  }

  std::int64_t time_of_query(const Sequence& sequence, int position) const {
    return query_timestamps ? query_timestamps[sequence.query_shift + position]
                            : timestamps[sequence.key_shift + position];
  }

  // P - 1: the furthest distance that has its own weight, and the index of distance 0.
  HF_HOST_DEVICE int reach() const { return position.count / 2; }

  HF_HOST_DEVICE int position_index(int key_minus_query) const {
    return reach() + smaller(larger(key_minus_query, -reach()), reach());
  }
};

// The weights at a distance and at the next.
struct alignas(8) WeightPair {
  float first, second;
};

// The same bias, laid out for the GPU kernels by sweep/relative_tables.cu. Weights are in the units
// of the activation's argument.
struct RelativeTables {
  static constexpr int kMargin = 136;  // The most that SlowTerms reads past its tile's corner.

  // By row, to kMargin past the last. The queries' are null if they have their events' timestamps.
  std::int64_t* key_times = nullptr;
  std::int64_t* query_times = nullptr;
  BucketScale scale = {};
  // By bucket; null without the time term.
  float* edges = nullptr;
  float* time_weights = nullptr;
  // By streamed minus own position, to kMargin past the reach, for sweeps that own queries and
  // keys. Zeros without the position term.
  WeightPair* by_distance[2] = {};
  gpu::ExactSums time_sums = {}, position_sums = {};
};

}  // namespace hyperfuse::hstu
