// One token's arithmetic, shared by every back end. N is the number of streams.
#pragma once

#include "core/math.hpp"
#include "mhc/problem.hpp"

namespace hyperfuse::mhc {

template <class Real>
HF_FORMULA Real inverse_rms(Real squares, std::int64_t count, Real eps) {
  return math::rsqrt(math::multiply_add(squares, math::reciprocal(static_cast<Real>(count)), eps));
}

// `dot` is a row of `fn` times the token.
template <class Real>
HF_FORMULA Real logit(Real dot, Real inverse_rms, Real scale, Real base) {
  return math::multiply_add(dot * inverse_rms, scale, base);
}

template <class Real>
HF_FORMULA Real gate_of(Real logit, Real eps) {
  return math::sigmoid(logit) + eps;
}

// Divides each of N lines by its sum plus `eps`. Line a's entry b is at a kAcross + b kAlong.
template <int N, int kAcross, int kAlong, class Real>
HF_FORMULA void normalise_lines(Real (&matrix)[N * N], Real eps) {
  HF_UNROLL
  for (int a = 0; a < N; ++a) {
    // Two sums halve the chain of dependent additions, which is what a decoding step waits for.
    Real sums[2] = {matrix[a * kAcross], eps};
    HF_UNROLL
    for (int b = 1; b < N; ++b) sums[b % 2] += matrix[a * kAcross + b * kAlong];
    const Real factor = math::reciprocal(sums[0] + sums[1]);
    HF_UNROLL
    for (int b = 0; b < N; ++b) matrix[a * kAcross + b * kAlong] *= factor;
  }
}

template <int N, class Real>
HF_FORMULA void softmax_rows(Real (&matrix)[N * N]) {
  HF_UNROLL
  for (int row = 0; row < N * N; row += N) {
    Real largest = matrix[row];
    HF_UNROLL
    for (int j = 1; j < N; ++j) largest = math::max(largest, matrix[row + j]);
    HF_UNROLL
    for (int j = 0; j < N; ++j) matrix[row + j] = math::exp(matrix[row + j] - largest);
  }
  normalise_lines<N, N, 1>(matrix, Real{0});
}

// Turns row-major logits into a nearly doubly stochastic matrix.
template <int N, class Real>
HF_FORMULA void sinkhorn(Real (&matrix)[N * N], int iters, Real eps) {
  softmax_rows<N>(matrix);
  HF_UNROLL
  for (Real& entry : matrix) entry += eps;
  normalise_lines<N, 1, N>(matrix, eps);
  HF_NO_UNROLL
  for (int iter = 1; iter < iters; ++iter) {
    normalise_lines<N, N, 1>(matrix, eps);
    normalise_lines<N, 1, N>(matrix, eps);
  }
}

// Writes a token's `post` and `comb`. `sums` holds its M dot products, then its sum of squares.
template <int N, class T, class Stored, class Real>
HF_FORMULA void write_coefficients(const Step<T, Stored, Real>& step, std::int64_t token,
                                   const Real* sums) {
  const Settings<Real>& settings = step.settings;
  const Real factor = inverse_rms(sums[mix_count(N)], N * step.width, settings.norm_eps);
  Real post[N];
  Real comb[N * N];
  HF_UNROLL
  for (int j = 0; j < N; ++j) {
    post[j] = settings.post_mult *
              math::sigmoid(logit<Real>(sums[N + j], factor, step.scale[1], step.base[N + j]));
  }
  HF_UNROLL
  for (int j = 0; j < N * N; ++j) {
    comb[j] = logit<Real>(sums[2 * N + j], factor, step.scale[2], step.base[2 * N + j]);
  }
  sinkhorn<N>(comb, settings.sinkhorn_iters, settings.eps);
  HF_UNROLL
  for (int j = 0; j < N; ++j) step.post[token * N + j] = static_cast<Stored>(post[j]);
  HF_UNROLL
  for (int j = 0; j < N * N; ++j) step.comb[token * N * N + j] = static_cast<Stored>(comb[j]);
}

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

}  // namespace hyperfuse::mhc
