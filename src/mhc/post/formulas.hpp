// The arithmetic of `post` and its gradient, shared by every back end.
#pragma once

#include "math/functions.hpp"
#include "mhc/post/params.hpp"

namespace hyperfuse::mhc {

// One column of y, from that column of the streams.
template <int N, class Real>
HF_FORMULA Real collapsed(const Real (&gate)[N], const Real (&x)[N]) {
  Real sum = gate[0] * x[0];
  HF_UNROLL
  for (int i = 1; i < N; ++i) sum = math::multiply_add(gate[i], x[i], sum);
  return sum;
}

// One column of stream j of x_new.
template <int N, class Stored, class Real>
HF_FORMULA Real mixed(int j, const Stored* post, const Stored* comb, Real h, const Real (&x)[N]) {
  Real sum = post[j] * h;
  HF_UNROLL
  for (int i = 0; i < N; ++i) sum = math::multiply_add(Real{comb[i * N + j]}, x[i], sum);
  return sum;
}

// `post` backward over a token's columns. Its N + 1 *sources* are h, then the streams, and row s of
// `weights` and of `grad_weights` is `post` for h and otherwise a row of `comb`.
template <int N, class Real>
struct PostGradient {
  Real weights[N + 1][N];
  Real grad_weights[N + 1][N] = {};

  // Streams past the call's get zero weights.
  template <class Stored>
  HF_FORMULA void load(const PostParams& params, int streams, std::int64_t token) {
    HF_UNROLL
    for (int s = 0; s <= N; ++s) {
      HF_UNROLL
      for (int j = 0; j < N; ++j) {
        weights[s][j] = 0;
        if (s > streams || j >= streams) continue;
        weights[s][j] = s == 0 ? params.post.as<Stored>()[token * streams + j]
                               : params.comb_at<Stored>(token, s - 1, j);
      }
    }
  }

  // Takes in one column of source s, and returns its gradient.
  HF_FORMULA Real column(int s, Real source, const Real (&grad_x_new)[N]) {
    HF_UNROLL
    for (int j = 0; j < N; ++j) {
      grad_weights[s][j] = math::multiply_add(source, grad_x_new[j], grad_weights[s][j]);
    }
    return collapsed(weights[s], grad_x_new);
  }
};

// Where entry [s][j] of a token's `grad_weights` goes, for s below `weight_rows`.
template <class Stored>
HF_FORMULA Stored& grad_weight_at(const PostBackwardParams& backward, std::int64_t token, int s,
                                  int j) {
  const int n = backward.forward.streams;
  return s == 0 ? backward.grad_post.as<Stored>()[token * n + j]
                : backward.grad_comb.as<Stored>()[(token * n + s - 1) * n + j];
}

}  // namespace hyperfuse::mhc
