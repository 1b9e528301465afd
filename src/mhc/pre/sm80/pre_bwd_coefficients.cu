// From the gradients of a token's gate, `post` and `comb` to those of its sums: a thread a token.
#include "mhc/common/gpu/sinkhorn_history.cuh"
#include "mhc/pre/formulas/backward.hpp"
#include "mhc/pre/gpu/out_norm.cuh"
#include "mhc/pre/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

template <int N>
using PaddedGrads = CoefficientGrads<padded_streams(N), float>;

// One token's column of TokenGradients' `terms`.
struct TokenTerms {
  float* first;
  std::int64_t tokens;

  HF_DEVICE float& operator[](int i) const { return first[i * tokens]; }
};

HF_HOST_DEVICE std::int64_t gate_part_count(const PreParams& pre) {
  return pre.tokens * ceil_div(pre.width, sm90::kBackwardColumns) * pre.streams;
}

HF_DEVICE void clear_gate_parts(const PreParams& pre, std::uint32_t* parts) {
  for (std::int64_t i = thread_matrix(); i < gate_part_count(pre) / 4; i += gridDim.x * blockDim.x)
    reinterpret_cast<uint4*>(parts)[i] = {kAbsentPart, kAbsentPart, kAbsentPart, kAbsentPart};
}

template <int N>
HF_DEVICE void write_gate_slopes(const PreBackwardParams& backward, std::int64_t token,
                                 GateSlopes* target) {
  const PreParams& pre = backward.forward;
  const Logits<float, float> logits(pre, N, backward.saved.as<float>() + token * sums_stride(N));
  const float factor = logits.factor();
  GateSlopes slopes[N];
  HF_UNROLL
  for (int i = 0; i < N; ++i) {
    const float term = sigmoid_slope(logits(i));
    const float dot = term * logits.scale(i) * factor;
    slopes[i] = {term, dot, logits.x_factor(dot * logits.dot(i)), term * logits.dot(i) * factor};
  }
  HF_UNROLL
  for (int i = 0; i < N; ++i) target[token * N + i] = slopes[i];
}

HF_DEVICE void write_out_norm_terms(const PreBackwardParams& backward, std::int64_t token,
                                    OutNormTerms* target) {
  const PreParams& pre = backward.forward;
  const float* sums = backward.saved.as<float>() + token * sums_stride(4);
  const Logits<float, float> logits(pre, 4, sums);
  const DotsWithY dots = DotsWithY::load(sums);
  float squares = 0;
  HF_UNROLL
  for (int i = 0; i < 4; ++i) squares = fmaf(logits.gate(token, i), dots.values[i], squares);
  const float factor = inverse_rms(fabsf(squares), pre.width, pre.out_norm_eps);
  HF_UNROLL
  for (int i = 0; i < 4; ++i) target[token * 4 + i] = {factor, factor * dots.values[i]};
}

template <int N>
__global__ void __launch_bounds__(kMaxHistoryThreads, 1)
    coefficients_kernel(const __grid_constant__ PreBackwardParams backward, const float* grad_gate,
                        const TokenGradients results) {
  const std::int64_t token = thread_matrix();
  const bool leaves_gate = N == 4 && grad_gate == nullptr;
  if (leaves_gate) {
    ptx::pdl_wait_and_trigger();
    clear_gate_parts(backward.forward, results.gate_parts);
  }
  if (token >= backward.forward.tokens) return ptx::pdl_wait_and_trigger();
  if (leaves_gate && !backward.forward.given_gate)
    write_gate_slopes<N>(backward, token, results.gate_slopes);
  if (leaves_gate && results.out_norm != nullptr)
    write_out_norm_terms(backward, token, results.out_norm);
  // The gate's kernel has waited for the inputs, so Sinkhorn's long chain need not wait for it.
  float token_grad_gate[N];
  const auto wait_for_grad_gate = [&] {
    ptx::pdl_wait_and_trigger();
    HF_UNROLL
    for (int i = 0; i < N; ++i) token_grad_gate[i] = leaves_gate ? 0 : grad_gate[token * N + i];
    return token_grad_gate;
  };
  auto* coefficient_grads = results.coefficient_grads.as<PaddedGrads<N>>();
  const TokenTerms terms{results.terms + token, backward.forward.tokens};
  const auto run = [&](PaddedGrads<N>& token_grads, auto token_terms) {
    coefficients_backward<N, float>(backward, token, wait_for_grad_gate, thread_history(),
                                    token_grads, token_terms);
  };
  if (N > 4) return run(coefficient_grads[token], terms);
  // Accumulate in registers where they fit: stores to global memory would serialise the loads.
  PaddedGrads<N> token_grads;
  float token_terms[weight_terms(N)] = {};
  run(token_grads, token_terms);
  coefficient_grads[token] = token_grads;
  HF_UNROLL
  for (int i = 0; i < weight_terms(N); ++i) terms[i] = token_terms[i];
}

}  // namespace

TokenGradients coefficient_gradients(const PreBackwardParams& backward, const float* grad_gate,
                                     gpu::PendingSums& sums, Call& call) {
  const PreParams& pre = backward.forward;
  TokenGradients results;
  if (grad_gate == nullptr) {
    results.gate_slopes = call.scratch<GateSlopes>(pre.tokens * pre.streams);
    results.gate_parts = call.scratch<std::uint32_t>(gate_part_count(pre));
    if (pre.norm_weight) results.out_norm = call.scratch<OutNormTerms>(pre.tokens * pre.streams);
  }
  with_streams(pre.streams, [&]<int N>() {
    results.coefficient_grads = {call.scratch<PaddedGrads<N>>(pre.tokens)};
    results.terms = call.scratch<float>(pre.tokens * weight_terms(N));
    gpu::Launch launch = history_launch(pre.tokens, N, pre.sinkhorn_iters);
    // An early launch would crowd these few blocks onto the SMs that the kernel before leaves idle.
    launch.is_programmatic = grad_gate != nullptr;
    launch.enqueue(call, coefficients_kernel<N>, backward, grad_gate, results);
    if (!pre.projects()) return;
    sums.add({results.terms, pre.rows(), pre.tokens, 1}, {backward.grad_base, 0, 1}, {});
    sums.add({results.terms + mix_count(N) * pre.tokens, pre.scales, pre.tokens, 1},
             {backward.grad_scale, 0, 1}, {});
  });
  return results;
}

}  // namespace hyperfuse::mhc::sm80
