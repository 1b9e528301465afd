// Sinkhorn's iteration on a row-major N x N matrix, and its gradient, shared by every back end.
#pragma once

#include "math/functions.hpp"
#include "mhc/common/params.hpp"

namespace hyperfuse::mhc {

// The divisors that the forward records for the backward: `history_size` values, `stride` apart.
template <class Real>
struct History {
  Real* divisors = nullptr;
  int stride = 1;

  // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it cannot see that `iters` is checked.
  HF_FORMULA Real& operator[](int i) const { return divisors[i * stride]; }
  HF_FORMULA History after(int count) const { return {divisors + count * stride, stride}; }
};

HF_HOST_DEVICE constexpr int history_size(int streams, int iters) { return 2 * iters * streams; }

enum class Lines : std::uint8_t { rows, columns };

template <int N, Lines kLines>
HF_FORMULA constexpr int entry(int line, int along) {
  return kLines == Lines::rows ? line * N + along : along * N + line;
}

// Divides each line by its sum plus `eps`.
template <int N, Lines kLines, bool kRecord = false, class Real>
HF_FORMULA void normalise(Real (&matrix)[N * N], Real eps, History<Real> history = {}) {
  HF_UNROLL
  for (int a = 0; a < N; ++a) {
    // Two partial sums halve the chain of dependent additions, which bounds decoding latency.
    Real sums[2] = {matrix[entry<N, kLines>(a, 0)], eps};
    HF_UNROLL
    for (int b = 1; b < N; ++b) sums[b % 2] += matrix[entry<N, kLines>(a, b)];
    if constexpr (kRecord) history[a] = sums[0] + sums[1];
    const Real factor = math::reciprocal(sums[0] + sums[1]);
    HF_UNROLL
    for (int b = 0; b < N; ++b) matrix[entry<N, kLines>(a, b)] *= factor;
  }
}

// `logit(j)` gives entry j.
template <int N, class Real, class Logit>
HF_FORMULA void softmax_rows(Real (&matrix)[N * N], Logit logit, const Iteration<Real>& iteration) {
  HF_UNROLL
  for (int j = 0; j < N * N; ++j) matrix[j] = logit(j);
  HF_UNROLL
  for (int row = 0; row < N * N; row += N) {
    Real largest = matrix[row];
    HF_UNROLL
    for (int j = 1; j < N; ++j) largest = math::max(largest, matrix[row + j]);
    HF_UNROLL
    for (int j = 0; j < N; ++j) matrix[row + j] = math::exp(matrix[row + j] - largest);
  }
  normalise<N, Lines::rows>(matrix, iteration.eps_after_softmax ? Real{0} : iteration.eps);
}

template <int N, bool kRecord = false, class Real, class Logit>
HF_FORMULA void run_sinkhorn(Real (&comb)[N * N], Logit logit, const Iteration<Real>& iteration,
                             History<Real> history = {}) {
  const Real eps = iteration.eps;
  softmax_rows<N>(comb, logit, iteration);
  HF_UNROLL
  for (int j = 0; j < N * N; ++j) comb[j] += iteration.eps_after_softmax ? eps : Real{0};
  normalise<N, Lines::columns, kRecord>(comb, eps, history);
  HF_NO_UNROLL
  for (int iter = 1; iter < iteration.iters; ++iter) {
    if constexpr (kRecord) history = history.after(2 * N);
    normalise<N, Lines::rows, kRecord>(comb, eps, kRecord ? history.after(-N) : history);
    normalise<N, Lines::columns, kRecord>(comb, eps, history);
  }
}

// The sum of grad times matrix along a line.
template <int N, Lines kLines, class Real>
HF_FORMULA Real line_dot(const Real (&matrix)[N * N], const Real (&grad)[N * N], int line) {
  Real dot{};
  HF_UNROLL
  for (int b = 0; b < N; ++b) {
    dot =
        math::multiply_add(grad[entry<N, kLines>(line, b)], matrix[entry<N, kLines>(line, b)], dot);
  }
  return dot;
}

// Takes `matrix` and its gradient back to before a `normalise`.
template <int N, Lines kLines, class Real>
HF_FORMULA void undo_normalise(Real (&matrix)[N * N], Real (&grad)[N * N], History<Real> history) {
  HF_UNROLL
  for (int a = 0; a < N; ++a) {
    const Real divisor = history[a];
    const Real factor = math::reciprocal(divisor);
    const Real dot = line_dot<N, kLines>(matrix, grad, a);
    HF_UNROLL
    for (int b = 0; b < N; ++b) {
      const int j = entry<N, kLines>(a, b);
      grad[j] = (grad[j] - dot) * factor;
      matrix[j] *= divisor;
    }
  }
}

// With `eps` in its divisor, the softmax depends on the row's maximum that was subtracted. As in
// PyTorch's `max`, the first of equal entries gets that gradient.
template <int N, class Real>
HF_FORMULA void undo_shift(const Real* row, Real* grad, Real dot_times_eps) {
  Real largest = row[0];
  HF_UNROLL
  for (int j = 1; j < N; ++j) largest = math::max(largest, row[j]);
  Real left = dot_times_eps * largest;
  HF_UNROLL
  for (int j = 0; j < N; ++j) {
    const Real share = row[j] == largest ? left : Real{0};
    grad[j] -= share;
    left -= share;
  }
}

// Turns the gradient of `comb` into that of the logits, through the finite iteration. Multiplying
// by the recorded divisors restores each earlier matrix, so none is stored.
template <int N, class Real, class Logit>
HF_FORMULA void run_sinkhorn_backward(Real (&grad)[N * N], Logit logit,
                                      const Iteration<Real>& iteration, History<Real> history) {
  Real matrix[N * N];
  run_sinkhorn<N, true>(matrix, logit, iteration, history);
  HF_NO_UNROLL
  for (int iter = iteration.iters - 1; iter > 0; --iter) {
    undo_normalise<N, Lines::columns>(matrix, grad, history.after(2 * iter * N));
    undo_normalise<N, Lines::rows>(matrix, grad, history.after((2 * iter - 1) * N));
  }
  undo_normalise<N, Lines::columns>(matrix, grad, history);
  // Recomputed: subtracting `eps` again would lose the small probabilities.
  softmax_rows<N>(matrix, logit, iteration);
  HF_UNROLL
  for (int row = 0; row < N; ++row) {
    const Real dot = line_dot<N, Lines::rows>(matrix, grad, row);
    HF_UNROLL
    for (int j = row * N; j < (row + 1) * N; ++j) grad[j] = matrix[j] * (grad[j] - dot);
    if (!iteration.eps_after_softmax)
      undo_shift<N>(matrix + row * N, grad + row * N, dot * iteration.eps);
  }
}

}  // namespace hyperfuse::mhc
