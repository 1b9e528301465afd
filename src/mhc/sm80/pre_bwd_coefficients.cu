// From the gradients of a token's gate, `post` and `comb` to those of its sums: a thread a token.
#include "gpu/sum_parts.hpp"
#include "mhc/formulas/backward.hpp"
#include "mhc/sm80/pre.hpp"
#include "mhc/sm80/sinkhorn_history.cuh"

namespace hyperfuse::mhc::sm80 {
namespace {

template <int N>
using PaddedGrads = CoefficientGrads<padded_streams(N), float>;

template <int N>
__global__ void __launch_bounds__(kMaxHistoryThreads, 1)
    coefficients_kernel(const __grid_constant__ PreBackwardParams backward, const float* grad_gate,
                        PaddedGrads<N>* coefficient_grads, float* terms) {
  const std::int64_t token = thread_matrix();
  if (token >= backward.forward.tokens) return ptx::pdl_wait_and_trigger();
  // The gate's kernel has waited for the inputs, so Sinkhorn's long chain need not wait for it.
  const auto wait_for_grad_gate = [&] {
    ptx::pdl_wait_and_trigger();
    return grad_gate + token * N;
  };
  const auto run = [&](PaddedGrads<N>& token_grads, float* token_terms) {
    coefficients_backward<N, float>(backward, token, wait_for_grad_gate, thread_history(),
                                    token_grads, token_terms);
  };
  if (N > 4) return run(coefficient_grads[token], terms + token * weight_terms(N));
  // Accumulate in registers where they fit: stores to global memory would serialise the loads.
  PaddedGrads<N> token_grads;
  float token_terms[weight_terms(N)] = {};
  run(token_grads, token_terms);
  coefficient_grads[token] = token_grads;
  HF_UNROLL
  for (int i = 0; i < weight_terms(N); ++i) terms[token * weight_terms(N) + i] = token_terms[i];
}

}  // namespace

InputPtr coefficient_gradients(const PreBackwardParams& backward, const float* grad_gate,
                               gpu::PendingSums& sums, Call& call) {
  const PreParams& pre = backward.forward;
  InputPtr result;
  with_streams(pre.streams, [&]<int N>() {
    auto* coefficient_grads = call.scratch<PaddedGrads<N>>(pre.tokens);
    auto* terms = call.scratch<float>(pre.tokens * weight_terms(N));
    history_launch(pre.tokens, N, pre.sinkhorn_iters)
        .enqueue(call, coefficients_kernel<N>, backward, grad_gate, coefficient_grads, terms);
    sums.add({terms, 1, pre.tokens, weight_terms(N)}, {backward.grad_base, 0, pre.rows()},
             {backward.grad_scale, mix_count(N), pre.scales});
    result = {coefficient_grads};
  });
  return result;
}

}  // namespace hyperfuse::mhc::sm80
