// The loss's arithmetic for one row. The negatives have a softmax of their own, which meets the
// positive only at the end. So a loss or a gradient near 0 keeps its relative precision.
#pragma once

#include <cmath>
#include <limits>

#include "core/portable.hpp"

namespace hyperfuse::retrieval {

// The first running maximum. It is finite, so that a score of -inf has the term 0.
template <class Real>
inline constexpr Real kNoMaximum = std::numeric_limits<Real>::lowest();

// What the backward keeps of a row. A negative's probability is `factor` exp(score - `maximum`).
template <class Real>
struct Softmax {
  Real maximum, factor;
  Real negatives;  // Their probabilities' sum, which is what the positive's lacks to 1.
};

// `sum` is that of exp(score - maximum) over the negatives. Returns the row's loss.
template <class Real>
HF_HOST_DEVICE Real finish_softmax(Real positive, Real maximum, Real sum, Softmax<Real>& softmax) {
  const Real log_odds = maximum - positive + std::log(sum);
  const Real lesser_odds = std::exp(-std::fabs(log_odds));
  const Real negatives = (log_odds > 0 ? 1 : lesser_odds) / (1 + lesser_odds);
  softmax = {maximum, sum == 0 ? 0 : negatives / sum, negatives};
  return (log_odds > 0 ? log_odds : 0) + std::log1p(lesser_odds);
}

// unit(e) = `inverse` e. A gradient g of unit(e) gives e the gradient `inverse` (g - along(g.e) e).
template <class Real>
struct UnitNorm {
  Real inverse = 1;
  bool is_unit = false;  // Otherwise `inverse` is a constant.

  UnitNorm() = default;

  HF_HOST_DEVICE UnitNorm(Real squares, Real eps) {
    const Real norm = std::sqrt(squares);
    is_unit = !(norm < eps);
    inverse = 1 / (is_unit ? norm : eps);
  }

  HF_HOST_DEVICE Real along(Real dot) const { return is_unit ? dot * inverse * inverse : 0; }
};

}  // namespace hyperfuse::retrieval
