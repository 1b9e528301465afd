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

// The weights at a distance and at the next.
struct alignas(8) WeightPair {
  float first, second;
};

// The same bias, laid out for the GPU kernels by relative_tables.cu. Weights are scaled by
// Silu::kUnit.
struct RelativeTables {
  static constexpr int kMargin = 136;  // How far GenericBias may read past a tile's first element.

  // By row, padded by kMargin. `query_times` is null if the queries use the keys' timestamps.
  std::int64_t* key_times = nullptr;
  std::int64_t* query_times = nullptr;
  BucketScale scale = {};
  // By bucket; null without the time term.
  float* edges = nullptr;
  float* time_weights = nullptr;
  // Position weights by n - m, padded by kMargin both ways: [0] for Q passes and [1] for KV passes.
  // Zeros without the position term.
  WeightPair* by_distance[2] = {};
  gpu::ExactSums time_sums = {}, position_sums = {};
};

}  // namespace hyperfuse::hstu
