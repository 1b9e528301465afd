// fp32 dot products and GEMMs, with three quarters of the registers as accumulators.
#pragma once

#include "simd/prefetcher.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {

inline float dot(const float* padded, const float* other, int count) {
  constexpr int kSums = kPadding / kLanes;
  Floats sums[kSums] = {};
  for (int column = 0; column < count; column += kPadding) {
    HF_EACH
    for (int i = 0; i < kSums; ++i) {
      const int at = column + i * kLanes;
      sums[i] = multiply_add(load(padded + at), load(other + at), sums[i]);
    }
  }
  HF_EACH
  for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  return sum_of_lanes(sums[0]);
}

// Few rows of `right`, which may come from L2, meet more of `left`, which should be in L1.
inline constexpr int kDotLeftRows = kRegisters == 16 ? 4 : kMaxDotRows;
inline constexpr int kDotRightRows = kRegisters == 16 ? 3 : 4;

template <int kLeft, int kRight>
void dots_tile(const DotProducts& job, int first_left, int first_right) {
  const std::int64_t left_stride = job.left.row_stride;
  const std::int64_t right_stride = job.right.row_stride;
  const float* left = static_cast<const float*>(job.left.data) + first_left * left_stride;
  const float* right = static_cast<const float*>(job.right.data) + first_right * right_stride;
  Floats sums[kLeft][kRight] = {};
  const auto step = [&](int column, auto read) {
    Floats rights[kRight];
    HF_EACH
    for (int j = 0; j < kRight; ++j) rights[j] = read(right + j * right_stride + column);
    HF_EACH
    for (int i = 0; i < kLeft; ++i) {
      Floats values = read(left + i * left_stride + column);
      keep_in_register(values);  // Rather than reloaded for each FMA.
      HF_EACH
      for (int j = 0; j < kRight; ++j) sums[i][j] = multiply_add(values, rights[j], sums[i][j]);
    }
  };
  const int whole = job.left.columns / kLanes * kLanes;
  for (int column = 0; column < whole; column += kLanes) {
    step(column, [&](const float* from) { return load(from); });
  }
  if (const int rest = job.left.columns - whole; rest > 0) {
    step(whole, [rest](const float* from) { return load_first(from, rest); });
  }
  HF_EACH
  for (int i = 0; i < kLeft; ++i) {
    float* results = job.results + (first_left + i) * job.result_pitch + first_right;
    HF_EACH
    for (int j = 0; j < kRight; ++j) results[j] = sum_of_lanes(sums[i][j]);
  }
}

inline void dots(const DotProducts& job) {
  Prefetcher prefetcher(job.upcoming, ceil_div(job.left.rows, kDotLeftRows) *
                                          ceil_div(job.right.rows, kDotRightRows));
  for (int i = 0; i < job.left.rows; i += kDotLeftRows) {
    for (int j = 0; j < job.right.rows; j += kDotRightRows) {
      prefetcher.step();
      with_count<kDotLeftRows>(job.left.rows - i, [&]<int kLeft>() {
        with_count<kDotRightRows>(job.right.rows - j,
                                  [&]<int kRight>() { dots_tile<kLeft, kRight>(job, i, j); });
      });
    }
  }
}

inline constexpr int kProductRows = 6;
inline constexpr int kProductVectors = kRegisters / 8;

template <int kRows, int kVectors>
void multiply_tile(const GemmProblem& job, int row, int column) {
  const std::int64_t row_stride = job.left.row_stride;
  const float* left = static_cast<const float*>(job.left.data) + row * row_stride;
  const float* right = job.right.data + column;
  Floats sums[kRows][kVectors] = {};
  HF_PRAGMA(GCC unroll 2)
  for (int steps = job.left.columns; steps > 0; --steps) {
    Floats rights[kVectors];
    HF_EACH
    for (int j = 0; j < kVectors; ++j) rights[j] = load(right + j * kLanes);
    HF_EACH
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = splat(left[i * row_stride]);
      HF_EACH
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(factor, rights[j], sums[i][j]);
    }
    left += job.left.column_stride;
    right += job.right.pitch;
  }
  // Adding the old result last keeps the chain of roundings short.
  const bool adds = job.adds;
  const Tile result{job.result[row] + column, job.result.pitch};
  HF_EACH
  for (int i = 0; i < kRows; ++i) {
    HF_EACH
    for (int j = 0; j < kVectors; ++j) {
      float* to = result[i] + j * kLanes;
      store(to, adds ? load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

inline void multiply(const GemmProblem& job) {
  Prefetcher prefetcher(job.upcoming, ceil_div(job.left.rows, kProductRows) *
                                          ceil_div(job.columns, kProductVectors * kLanes));
  for (int column = 0; column < job.columns; column += kProductVectors * kLanes) {
    with_count<kProductVectors>(ceil_div(job.columns - column, kLanes), [&]<int kVectors>() {
      for (int row = 0; row < job.left.rows; row += kProductRows) {
        prefetcher.step();
        with_count<kProductRows>(job.left.rows - row, [&]<int kRows>() {
          multiply_tile<kRows, kVectors>(job, row, column);
        });
      }
    });
  }
}

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
