// Checked calls of `logits` and its backward, with the arithmetic that every back end shares.
#pragma once

#include "mhc/pre/formulas/forward.hpp"

namespace hyperfuse::mhc {

inline constexpr int kMaxLogits = 128;

// A token's *sums* are its dot products with the rows of `fn`, then its sum of squares.
struct LogitsParams {
  DType dtype;
  std::int64_t tokens, width;  // The width is n d.
  int rows;
  InputPtr x, fn;
  Scalar norm_eps = {};
  OutputPtr logits = {}, saved = {};

  HF_HOST_DEVICE int sums() const { return rows + 1; }

  // Stores a token's sum of that number, and its logit if it has one.
  template <class Stored, class Real>
  HF_FORMULA void store(std::int64_t token, int number, Real sum, Real squares) const {
    if (saved) saved.as<Stored>()[token * sums() + number] = static_cast<Stored>(sum);
    if (number == rows) return;
    logits.as<Stored>()[token * rows + number] =
        static_cast<Stored>(sum * inverse_rms(squares, width, norm_eps));
  }
};

struct LogitsBackwardParams {
  LogitsParams forward;
  InputPtr saved, grad_logits;
  OutputPtr grad_x, grad_fn = {};

  // Writes the gradients of a token's dot products, and then `x_factor`. With those,
  //   grad_x = dots . fn + x_factor x     grad_fn += dots (x) x
  template <class Stored, class Real>
  HF_FORMULA void find_grad_sums(std::int64_t token, Real* grad_sums) const {
    const Stored* sums = saved.as<Stored>() + token * forward.sums();
    const Real factor = inverse_rms<Real>(sums[forward.rows], forward.width, forward.norm_eps);
    Real weighted = 0;
    for (int row = 0; row < forward.rows; ++row) {
      const Real grad = grad_logits.as<Stored>()[token * forward.rows + row] * factor;
      weighted = math::multiply_add(grad, Real{sums[row]}, weighted);
      grad_sums[row] = grad;
    }
    grad_sums[forward.rows] = -weighted * factor * factor / static_cast<Real>(forward.width);
  }
};

HF_DECLARE_BACKENDS(LogitsParams)
HF_DECLARE_BACKENDS(LogitsBackwardParams)

}  // namespace hyperfuse::mhc
