#include "retrieval/loss/simd.hpp"

#include <algorithm>

#include "simd/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {
namespace {

// Reads at most `count` values. The other lanes are zero.
template <class T>
HF_INLINE Floats load_at_most(const T* from, int count) {
  if (count >= kLanes) return load(from);
  if constexpr (std::is_same_v<T, float>) {
    return load_first(from, count);
  } else {
    T padded[kLanes] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
  }
}

template <class T>
void score_as(const GatheredRows job, const float* query, float* dots, float* squares) {
  constexpr int kAhead = 6;  // Rows. No hardware prefetcher can guess them.
  constexpr int kLineValues = 64 / sizeof(T);
  for (int i = -kAhead; i < job.count; ++i) {
    for (int column = 0; i + kAhead < job.count && column < job.width; column += kLineValues)
      __builtin_prefetch(static_cast<const T*>(job.rows[i + kAhead]) + column);
    if (i < 0) continue;
    const auto* row = static_cast<const T*>(job.rows[i]);
    Floats dot{};
    Floats square{};
    for (int column = 0; column < job.width; column += kLanes) {
      const Floats values = load_at_most(row + column, job.width - column);
      dot = multiply_add(values, load(query + column), dot);
      square = multiply_add(values, values, square);
    }
    dots[i] = sum_of_lanes(dot);
    squares[i] = sum_of_lanes(square);
  }
}

void score(const GatheredRows& job, const float* query, float* dots, float* squares) {
  with_type(job.dtype, [&]<class T>() { score_as<T>(job, query, dots, squares); });
}

template <class T, int kVectors>
void add_columns(const GatheredRows job, int column, const float* weights, float kept, float* sum) {
  const int in_last = job.width - column - (kVectors - 1) * kLanes;
  Floats sums[kVectors] = {};
  for (int i = 0; i < job.count; ++i) {
    const T* row = static_cast<const T*>(job.rows[i]) + column;
    HF_EACH
    for (int j = 0; j < kVectors; ++j) {
      const Floats values = load_at_most(row + j * kLanes, j + 1 < kVectors ? kLanes : in_last);
      sums[j] = multiply_add(splat(weights[i]), values, sums[j]);
    }
  }
  HF_EACH
  for (int j = 0; j < kVectors; ++j) {
    float* to = sum + column + j * kLanes;
    store(to, multiply_add(splat(kept), load(to), sums[j]));
  }
}

void add_rows(const GatheredRows& job, const float* weights, float kept, float* sum) {
  constexpr int kMostVectors = 8;
  with_type(job.dtype, [&]<class T>() {
    for (int column = 0; column < job.width; column += kMostVectors * kLanes) {
      with_count<kMostVectors>(ceil_div(job.width - column, kLanes), [&]<int kVectors>() {
        add_columns<T, kVectors>(job, column, weights, kept, sum);
      });
    }
  });
}

float exponentiate(float* scores, int count, float& maximum) {
  const int padded = round_up(count, kLanes);
  std::fill(scores + count, scores + padded, -std::numeric_limits<float>::infinity());
  Floats largest = splat(maximum);
  for (int i = 0; i < padded; i += kLanes) largest = max(load(scores + i), largest);
  for (int lane = 0; lane < kLanes; ++lane) maximum = std::max<float>(maximum, largest[lane]);
  Floats sum{};
  for (int i = 0; i < padded; i += kLanes) {
    const Floats terms = exp(load(scores + i) - maximum);
    store(scores + i, terms);
    sum += terms;
  }
  return sum_of_lanes(sum);
}

}  // namespace

constinit const LossKernels kLossKernels{score, add_rows, exponentiate};

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
