// A checked call of `sinkhorn` or its backward.
#pragma once

#include "mhc/common/sinkhorn.hpp"

namespace hyperfuse::mhc {

// The forward, or with `grad_comb` the backward.
struct SinkhornParams {
  DType dtype;
  std::int64_t matrices;
  int streams;
  int iters = 1;
  Scalar eps = {};
  InputPtr logits;
  InputPtr grad_comb = {};
  OutputPtr result = {};
  bool eps_after_softmax = true;

  template <class Real>
  HF_HOST_DEVICE Iteration<Real> iteration() const {
    return {iters, eps.as<Real>(), eps_after_softmax};
  }
};

// Computes one matrix of the result.
template <int N, class Stored, class Real>
HF_FORMULA void sinkhorn_matrix(const SinkhornParams& problem, std::int64_t index,
                                History<Real> history) {
  const std::int64_t first = index * N * N;
  const auto logit = [&](int j) { return Real{problem.logits.as<Stored>()[first + j]}; };
  const auto iteration = problem.iteration<Real>();
  Real result[N * N];
  if (problem.grad_comb) {
    HF_UNROLL
    for (int j = 0; j < N * N; ++j) result[j] = problem.grad_comb.as<Stored>()[first + j];
    run_sinkhorn_backward<N>(result, logit, iteration, history);
  } else {
    run_sinkhorn<N>(result, logit, iteration);
  }
  HF_UNROLL
  for (int j = 0; j < N * N; ++j)
    problem.result.as<Stored>()[first + j] = static_cast<Stored>(result[j]);
}

HF_DECLARE_BACKENDS(SinkhornParams)

}  // namespace hyperfuse::mhc
