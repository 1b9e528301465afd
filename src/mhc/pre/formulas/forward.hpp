// One token's arithmetic, shared by every back end. N is the number of streams, `Stored` the type
// of the coefficients in memory, and `Real` the type to compute in.
#pragma once

#include <cfloat>

#include "mhc/common/sinkhorn.hpp"
#include "mhc/post/formulas.hpp"
#include "mhc/pre/params.hpp"

namespace hyperfuse::mhc {

// NaN if the squares have overflowed. The factor would be 0, and its products would look right.
template <class Real>
HF_FORMULA Real unless_overflowed(Real squares, Real factor) {
  return math::multiply_add(squares, Real{}, factor);
}

template <class Real>
HF_FORMULA Real inverse_rms(Real squares, std::int64_t count, Scalar eps) {
  const Real reciprocal = math::reciprocal(static_cast<Real>(count));
  return unless_overflowed<Real>(
      squares, math::rsqrt(math::multiply_add(squares, reciprocal, eps.as<Real>())));
}

// What a token's dot products with `fn` are multiplied by.
template <class Real>
HF_FORMULA Real norm_factor(const PreParams& pre, Real squares, std::int64_t count) {
  if (pre.norm_eps_inside_sqrt) return inverse_rms(squares, count, pre.norm_eps);
  const Real mean = squares * math::reciprocal(static_cast<Real>(count));
  return unless_overflowed<Real>(squares,
                                 math::reciprocal(math::sqrt(mean) + pre.norm_eps.as<Real>()));
}

// `dot` is a row of `fn` times the token.
template <class Real>
HF_FORMULA Real logit_of(Real dot, Real inverse_rms, Real scale, Real base) {
  return math::multiply_add(dot * inverse_rms, scale, base);
}

template <class Real>
HF_FORMULA Real gate_of(Real logit, Scalar eps) {
  return math::sigmoid(logit) + eps.as<Real>();
}

template <class Real>
HF_FORMULA Real post_of(Real logit, const PreParams& pre) {
  return math::multiply_add(pre.post_mult.as<Real>(), math::sigmoid(logit),
                            pre.post_eps.as<Real>());
}

// A token's logits, from its sums.
template <class Stored, class Real, class Sum = Real>
class Logits {
 public:
  HF_FORMULA Logits(const PreParams& pre, int streams, const Sum* sums)
      : pre_(pre),
        streams_(streams),
        sums_(sums),
        factor_(norm_factor<Real>(pre, sums[mix_count(streams)], streams * pre.width)) {}

  // 0 for the gate's rows, 1 for those of `post`, 2 for those of `comb`.
  HF_FORMULA int part_of(int row) const { return row < 2 * streams_ ? row / streams_ : 2; }
  HF_FORMULA Real factor() const { return factor_; }
  HF_FORMULA Real dot(int row) const { return sums_[row]; }
  HF_FORMULA Real scale(int row) const { return pre_.scale.as<Stored>()[part_of(row)]; }

  HF_FORMULA Real operator()(int row) const {
    return logit_of<Real>(dot(row), factor_, scale(row), pre_.base.as<Stored>()[row]);
  }

  // The gradient of x through `factor`, over x. `weighted` is the sum over rows of a dot product
  // times its gradient.
  HF_FORMULA Real x_factor(Real weighted) const {
    const Real share = math::reciprocal(static_cast<Real>(streams_ * pre_.width));
    if (pre_.norm_eps_inside_sqrt) return -weighted * factor_ * factor_ * share;
    const Real mean = sums_[mix_count(streams_)] * share;
    return mean < Real{FLT_MIN} ? 0 : -weighted * factor_ * math::rsqrt(mean) * share;
  }

  // The gate that y uses: the given one in the shifted forms.
  HF_FORMULA Real gate(std::int64_t token, int i) const {
    return pre_.given_gate ? pre_.given_gate.as<Stored>()[token * streams_ + i]
                           : gate_of((*this)(i), pre_.eps);
  }

 private:
  const PreParams& pre_;
  int streams_;
  const Sum* sums_;
  Real factor_;
};

// Writes a token's `post`, `comb` and `next_gate`.
template <int N, class Stored, class Real>
HF_FORMULA void write_coefficients(const PreParams& pre, std::int64_t token, const Real* sums) {
  if (!pre.has_post()) return;
  const Logits<Stored, Real> logits(pre, N, sums);
  // Load everything before any store, since the compiler must assume that a store aliases `base`.
  Real gate[N];
  Real post[N];
  Real comb[N * N];
  HF_UNROLL
  for (int j = 0; j < N; ++j) {
    gate[j] = gate_of(logits(j), pre.eps);
    post[j] = post_of(logits(N + j), pre);
  }
  if (pre.has_comb()) {
    run_sinkhorn<N>(comb, [&](int j) { return logits(2 * N + j); }, pre.iteration<Real>());
    HF_UNROLL
    for (int j = 0; j < N * N; ++j)
      pre.comb.as<Stored>()[token * N * N + j] = static_cast<Stored>(comb[j]);
  }
  HF_UNROLL
  for (int j = 0; j < N; ++j) {
    if (pre.next_gate) pre.next_gate.as<Stored>()[token * N + j] = static_cast<Stored>(gate[j]);
    pre.post.as<Stored>()[token * N + j] = static_cast<Stored>(post[j]);
  }
}

template <class Real>
HF_FORMULA Real normalised(Real y, Real inverse_rms, Real weight) {
  return y * inverse_rms * weight;
}

template <class T>
double norm_weight_at(const PreParams& pre, std::int64_t column) {
  return pre.norm_weight_is_narrow
             ? static_cast<double>(pre.norm_weight.as<T>()[column])
             : pre.norm_weight
                   .as<std::conditional_t<std::is_same_v<T, double>, double, float>>()[column];
}

}  // namespace hyperfuse::mhc
