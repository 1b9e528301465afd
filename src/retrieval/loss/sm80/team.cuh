// A team is the neighbouring lanes of a warp that hold one row of D values in their registers.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/reduce.cuh"
#include "gpu/vector.cuh"
#include "retrieval/loss/params.hpp"

namespace hyperfuse::retrieval::sm80 {

inline constexpr int kThreads = 128;

// A lane has kCount values, in vectors of kVector that alternate with the other lanes'.
template <int kVector, int kCount>
class Team {
 public:
  static constexpr int kValues = kCount;
  static constexpr int kBatch = 32 / kValues;  // The rows that a team has in flight.
  static constexpr int kResidentBlocks = kValues == 8 ? 5 : 1;
  using Values = float[kValues];

  // A row as it was loaded.
  template <class T>
  struct Row {
    gpu::Vector<T, kVector> vectors[kValues / kVector];

    HF_DEVICE float operator[](int i) const { return vectors[i / kVector][i % kVector]; }
  };

  // At least kBatch, so that a warp's batches are at most 32 rows.
  static HF_HOST_DEVICE int lanes_for(int width) {
    int lanes = kBatch;
    while (lanes * kValues < width) lanes *= 2;
    return lanes;
  }

  static gpu::Launch launch_for(std::int64_t teams, int width) {
    return {.blocks = ceil_div(teams * lanes_for(width), kThreads), .threads = kThreads};
  }

  HF_DEVICE explicit Team(int width)
      : lanes(lanes_for(width)), lane(gpu::lane_index() & (lanes - 1)), width_(width) {}

  HF_DEVICE std::int64_t index_in_grid() const {
    return (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  }

  // Zeros unless it `exists`.
  template <class T>
  HF_DEVICE Row<T> load(const T* row, bool exists) const {
    Row<T> result;
    HF_UNROLL
    for (int i = 0; i < kValues / kVector; ++i)
      result.vectors[i] = gpu::load_if<kVector>(exists && column(i) < width_, row + column(i));
    return result;
  }

  HF_DEVICE void read(Values& values, const Matrix& matrix, std::int64_t row, bool exists) const {
    gpu::with_entry_type<false>(matrix.dtype, [&]<class T>() {
      const Row<T> loaded = load(matrix.at<T>(row), exists);
      HF_UNROLL
      for (int i = 0; i < kValues; ++i) values[i] = loaded[i];
    });
  }

  HF_DEVICE void prefetch(const Matrix& matrix, std::int64_t row) const {
    gpu::with_entry_type<false>(matrix.dtype, [&]<class T>() {
      if (lane * kValues < width_) ptx::prefetch_l2(matrix.at<T>(row) + lane * kValues);
    });
  }

  // Stores `factor` times the values as a row of a contiguous matrix.
  HF_DEVICE void write(OutputPtr matrix, DType dtype, std::int64_t row, const Values& values,
                       float factor) const {
    gpu::with_entry_type<false>(dtype, [&]<class T>() {
      HF_UNROLL
      for (int i = 0; i < kValues / kVector; ++i) {
        float scaled[kVector];
        HF_UNROLL
        for (int j = 0; j < kVector; ++j) scaled[j] = factor * values[i * kVector + j];
        gpu::store_if(column(i) < width_, matrix.as<T>() + row * width_ + column(i),
                      gpu::Vector<T, kVector>::rounded(scaled));
      }
    });
  }

  // Every lane of the warp must call this, and what calls it.
  HF_DEVICE float dot(const auto& a, const auto& b) const {
    float sum = 0;
    HF_UNROLL
    for (int i = 0; i < kValues; ++i) sum = fmaf(a[i], b[i], sum);
    HF_UNROLL
    for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
      if (distance < lanes) sum += __shfl_xor_sync(gpu::kAllLanes, sum, distance);
    }
    return sum;
  }

  // From a row's dot product to its score.
  HF_DEVICE float scale_of(const LossParams& params, const auto& row) const {
    const auto unnormed = params.inverse_temperature.as<float>();
    if (!params.normalize) return unnormed;
    return unnormed * ptx::reciprocal(fmaxf(ptx::sqrt(dot(row, row)), params.eps.as<float>()));
  }

  // Turns the gradient of unit(row) into the row's, but for the factor that it returns.
  HF_DEVICE float through_norm(const LossParams& params, Values& gradient,
                               const Values& row) const {
    if (!params.normalize) return 1;
    const UnitNorm<float> norm = params.norm(dot(row, row));
    const float along = norm.along(dot(gradient, row));
    HF_UNROLL
    for (int i = 0; i < kValues; ++i) gradient[i] = fmaf(-along, row[i], gradient[i]);
    return norm.inverse;
  }

  int lanes, lane;

 private:
  HF_DEVICE int column(int vector) const { return (vector * lanes + lane) * kVector; }

  int width_;
};

// Calls body<Team>() with the team for the call's rows.
template <class Body>
void with_team(const LossParams& params, Body body) {
  constexpr int kVector = 4;
  const auto is_aligned = [](const Matrix& matrix) {
    return matrix.is_aligned_to(kVector * size_of(matrix.dtype), size_of(matrix.dtype));
  };
  const auto with_values = [&]<int kRun>() {
    if (params.width <= 8 * gpu::kWarpSize) return body.template operator()<Team<kRun, 8>>();
    body.template operator()<Team<kRun, kMaxWidth / gpu::kWarpSize>>();
  };
  if (params.width % kVector == 0 && is_aligned(params.query) && is_aligned(params.table) &&
      is_aligned(params.positives))
    return with_values.template operator()<kVector>();
  with_values.template operator()<1>();
}

// For kernels in which a warp has a query.
inline gpu::Launch launch_for_queries(const LossParams& params) {
  return {.blocks = ceil_div(params.queries, kThreads / gpu::kWarpSize), .threads = kThreads};
}

HF_DEVICE int query_of_warp() {
  return static_cast<int>(blockIdx.x) * (kThreads / gpu::kWarpSize) + gpu::warp_index();
}

}  // namespace hyperfuse::retrieval::sm80
