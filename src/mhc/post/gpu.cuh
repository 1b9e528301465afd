// The column-wise formulas, on a lane's vector of columns from each stream.
#pragma once

#include "gpu/vector.cuh"
#include "mhc/post/formulas.hpp"

namespace hyperfuse::mhc {

// One token's `post` and `comb`, in registers.
template <int N>
struct PostWeights {
  float post[N];
  float comb[N * N];

  HF_DEVICE PostWeights(const float* token_post, const float* token_comb) {
    gpu::load_floats<kRun>(post, token_post);
    gpu::load_floats<kRun>(comb, token_comb);
  }

  HF_DEVICE PostWeights(const PostParams& params, std::int64_t token) {
    gpu::load_floats<kRun>(post, params.post.as<float>() + token * N);
    HF_UNROLL
    for (int i = 0; i < N * N; ++i) comb[i] = i % (N + 1) == 0 ? 1 : 0;
    if (params.comb) gpu::load_floats<kRun>(comb, params.comb.as<float>() + token * N * N);
  }

  // For a call of at most N streams. The others get zeros.
  static HF_DEVICE PostWeights padded(const PostParams& params, std::int64_t token) {
    const int n = params.streams;
    PostWeights weights;
    HF_UNROLL
    for (int j = 0; j < N; ++j)
      weights.post[j] = j < n ? params.post.as<float>()[token * n + j] : 0;
    HF_UNROLL
    for (int i = 0; i < N * N; ++i)
      weights.comb[i] = i / N < n && i % N < n ? params.comb_at<float>(token, i / N, i % N) : 0;
    return weights;
  }

 private:
  PostWeights() = default;

  static constexpr int kRun = N % 4 == 0 ? 4 : 1;
};

template <int N, class T, int kCount>
struct StreamVectors {
  using Vector = gpu::Vector<T, kCount>;

  Vector streams[N];

  StreamVectors() = default;

  // Streams from `present` on are zero.
  HF_DEVICE StreamVectors(const T* first, std::int64_t stream_stride, int present = N) {
    HF_UNROLL
    for (int i = 0; i < N; ++i)
      streams[i] = gpu::load_if<kCount>(i < present, first + i * stream_stride);
  }

  HF_DEVICE void read_column(int column, float (&values)[N]) const {
    HF_UNROLL
    for (int i = 0; i < N; ++i) values[i] = streams[i][column];
  }

  HF_DEVICE Vector collapse(const float (&gate)[N]) const {
    float y[kCount];
    HF_UNROLL
    for (int column = 0; column < kCount; ++column) {
      float x[N];
      read_column(column, x);
      y[column] = collapsed(gate, x);
    }
    return Vector::rounded(y);
  }

  HF_DEVICE StreamVectors mix(const PostWeights<N>& weights, const Vector& h) const {
    float x_new[N][kCount];
    HF_UNROLL
    for (int column = 0; column < kCount; ++column) {
      float x[N];
      read_column(column, x);
      HF_UNROLL
      for (int j = 0; j < N; ++j)
        x_new[j][column] = mixed(j, weights.post, weights.comb, h[column], x);
    }
    StreamVectors result;
    HF_UNROLL
    for (int j = 0; j < N; ++j) result.streams[j] = Vector::rounded(x_new[j]);
    return result;
  }
};

// x_new, from global memory.
template <class T, int kCount, int N>
HF_DEVICE StreamVectors<N, T, kCount> mixed_streams(const PostParams& params,
                                                    const PostWeights<N>& weights,
                                                    std::int64_t token, std::int64_t column) {
  const StreamVectors<N, T, kCount> x(params.x.as<T>() + token * N * params.width + column,
                                      params.width);
  return x.mix(weights, gpu::load<kCount>(params.h.as<T>() + token * params.width + column));
}

}  // namespace hyperfuse::mhc
