// From the gradients of a token's gate, `post` and `comb` to those of its sums: a thread a token.
#include "gpu/sum_parts.hpp"
#include "mhc/formulas/backward.hpp"
#include "mhc/sm80/pre.hpp"
#include "mhc/sm80/sinkhorn_history.cuh"

namespace hyperfuse::mhc::cuda {
namespace {

template <int N>
using PaddedAdjoint = Adjoint<stream_room(N), float>;

template <int N>
__global__ void __launch_bounds__(kMaxHistoryThreads, 1)
    coefficients_kernel(const __grid_constant__ StepBackward backward, const float* grad_gate,
                        PaddedAdjoint<N>* adjoints, float* terms) {
  const std::int64_t token = thread_matrix();
  gpu::await_previous_kernel();
  if (token >= backward.step.tokens) return;
  const auto run = [&](PaddedAdjoint<N>& adjoint, float* token_terms) {
    coefficients_backward<N, float>(backward, token, grad_gate + token * N, thread_history(),
                                    adjoint, token_terms);
  };
  if (N > 4) return run(adjoints[token], terms + token * weight_terms(N));
  // Where they fit, the results wait in registers: no load may overtake a store.
  PaddedAdjoint<N> adjoint;
  float token_terms[weight_terms(N)] = {};
  run(adjoint, token_terms);
  adjoints[token] = adjoint;
  HF_UNROLL
  for (int i = 0; i < weight_terms(N); ++i) terms[token * weight_terms(N) + i] = token_terms[i];
}

}  // namespace

In coefficient_gradients(const StepBackward& backward, const float* grad_gate, Call& call) {
  const Step& step = backward.step;
  In result;
  with_streams(step.streams, [&]<int N>() {
    auto* adjoints = call.scratch<PaddedAdjoint<N>>(step.tokens);
    auto* terms = call.scratch<float>(step.tokens * weight_terms(N));
    history_launch(step.tokens, N, step.sinkhorn_iters)
        .enqueue(call, coefficients_kernel<N>, backward, grad_gate, adjoints, terms);
    gpu::sum_parts({terms, 1, step.tokens, weight_terms(N)}, {backward.grad_base, 0, step.rows()},
                   {backward.grad_scale, mix_count(N), step.scales()}, call);
    result = {adjoints};
  });
  return result;
}

}  // namespace hyperfuse::mhc::cuda
