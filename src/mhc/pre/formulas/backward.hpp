// The gradients of forward.hpp, shared by every back end.
#pragma once

#include "mhc/pre/formulas/forward.hpp"

namespace hyperfuse::mhc {

// The result of a token's coefficient backward, for up to N streams. With it,
//   grad_x[i] = gate[i] grad_y + (dots . fn)[i] + x_factor x[i]     grad_fn += dots (x) x
// Entries past the call's rows and streams are zero.
template <int N, class Real>
struct alignas(kAlignment) CoefficientGrads {
  Real dots[mix_count(N)];
  Real gate[N];
  Real x_factor;
};

// A token's terms of the gradients of `base`, then of `scale`.
HF_HOST_DEVICE constexpr int weight_terms(int streams) { return mix_count(streams) + 3; }

// Unlike s (1 - s), this stays exact where the sigmoid is nearly 1.
template <class Real>
HF_FORMULA Real sigmoid_slope(Real logit) {
  return math::sigmoid(logit) * math::sigmoid(-logit);
}

// `grad_gate` is the gradient of the gate that y used, and `grad_comb` that of `comb`'s logits.
// `terms` gets `weight_terms` values.
template <int N, class Stored, int kPaddedN, class Real>
HF_FORMULA void sums_backward(const PreBackwardParams& backward, std::int64_t token,
                              const Logits<Stored, Real, Stored>& logits, const Real* grad_gate,
                              const Real* grad_comb, CoefficientGrads<kPaddedN, Real>& token_grads,
                              auto terms) {
  const PreParams& pre = backward.forward;
  const auto through_sigmoid = [&](int row, Real grad) {
    return grad * sigmoid_slope(logits(row));
  };
  Real grad_scale[3] = {};
  Real grad_factor = 0;
  const auto take = [&](int row, Real grad_logit) {
    terms[row] = grad_logit;
    token_grads.dots[row] = grad_logit * logits.scale(row) * logits.factor();
    grad_scale[logits.part_of(row)] += grad_logit * logits.dot(row) * logits.factor();
    grad_factor += token_grads.dots[row] * logits.dot(row);
  };

  token_grads = {};
  HF_UNROLL
  for (int i = 0; i < N; ++i) {
    token_grads.gate[i] = logits.gate(token, i);
    if (pre.given_gate)
      backward.grad_given_gate.as<Stored>()[token * N + i] = static_cast<Stored>(grad_gate[i]);
    if (!pre.projects()) continue;
    take(i, through_sigmoid(i, pre.given_gate ? backward.grad_next_gate.as<Stored>()[token * N + i]
                                              : grad_gate[i]));
  }
  if (pre.has_post()) {
    HF_UNROLL
    for (int j = 0; j < N; ++j) {
      take(N + j, through_sigmoid(N + j, pre.post_mult.as<Real>() *
                                             backward.grad_post.as<Stored>()[token * N + j]));
    }
  }
  if (pre.has_comb()) {
    HF_UNROLL
    for (int j = 0; j < N * N; ++j) take(2 * N + j, grad_comb[j]);
  }
  HF_UNROLL
  for (int part = 0; part < 3; ++part) terms[mix_count(N) + part] = grad_scale[part];
  if (pre.projects()) token_grads.x_factor = logits.x_factor(grad_factor);
}

// The same, after taking the gradient of `comb` through Sinkhorn. Only then is `grad_gate()`
// called.
template <int N, class Stored, int kPaddedN, class Real>
HF_FORMULA void coefficients_backward(const PreBackwardParams& backward, std::int64_t token,
                                      auto grad_gate, History<Real> history,
                                      CoefficientGrads<kPaddedN, Real>& token_grads, auto terms) {
  const PreParams& pre = backward.forward;
  const Logits<Stored, Real, Stored> logits(pre, N,
                                            backward.saved.as<Stored>() + token * sums_stride(N));
  Real grad_comb[N * N] = {};
  if (pre.has_comb()) {
    HF_UNROLL
    for (int j = 0; j < N * N; ++j)
      grad_comb[j] = backward.grad_comb.as<Stored>()[token * N * N + j];
    run_sinkhorn_backward<N>(
        grad_comb, [&](int j) { return logits(2 * N + j); }, pre.iteration<Real>(), history);
  }
  sums_backward<N, Stored>(backward, token, logits, grad_gate(), grad_comb, token_grads, terms);
}

// The output norm's backward for one token. y is the collapse before the norm.
template <class Real>
class NormBackward {
 public:
  // `squares` is the sum of y^2 over the columns, and `weighted` that of y weight grad.
  HF_FORMULA NormBackward(const PreParams& pre, Real squares, Real weighted)
      : factor_(inverse_rms(squares, pre.width, pre.out_norm_eps)),
        pull_(weighted * factor_ * factor_ * math::reciprocal(static_cast<Real>(pre.width))) {}

  HF_FORMULA Real grad_y(Real y, Real weight, Real grad) const {
    return math::multiply_add(-pull_, y, weight * grad) * factor_;
  }

  HF_FORMULA Real grad_weight(Real y, Real grad) const { return y * factor_ * grad; }

 private:
  Real factor_, pull_;
};

}  // namespace hyperfuse::mhc
