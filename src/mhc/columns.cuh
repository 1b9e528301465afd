// The column-wise formulas, on a lane's vector of columns from each stream.
#pragma once

#include "gpu/vector.cuh"
#include "mhc/formulas.hpp"

namespace hyperfuse::mhc {

template <int N, class T, int kCount>
struct StreamVectors {
  using Vector = gpu::Vector<T, kCount>;

  Vector streams[N];

  HF_DEVICE StreamVectors(const T* first, std::int64_t stream_stride) {
    HF_UNROLL
    for (int i = 0; i < N; ++i) streams[i] = gpu::load<kCount>(first + i * stream_stride);
  }

  // Rounds formula(column, the streams' values there) for each column.
  template <class Formula>
  HF_DEVICE Vector map(Formula formula) const {
    float results[kCount];
    HF_UNROLL
    for (int column = 0; column < kCount; ++column) {
      float x[N];
      HF_UNROLL
      for (int i = 0; i < N; ++i) x[i] = streams[i][column];
      results[column] = formula(column, x);
    }
    return Vector::rounded(results);
  }

  HF_DEVICE Vector collapse(const float (&gate)[N]) const {
    return map([&](int /*column*/, const float (&x)[N]) { return collapsed(gate, x); });
  }

  HF_DEVICE Vector mix(int j, const float* post, const float* comb, const Vector& h) const {
    return map([&](int column, const float (&x)[N]) { return mixed(j, post, comb, h[column], x); });
  }
};

}  // namespace hyperfuse::mhc
