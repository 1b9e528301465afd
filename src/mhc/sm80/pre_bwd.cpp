// `pre`'s backward: the gate's gradient, then the coefficients', then those of the streams and
// `fn`.
#include "mhc/backends.hpp"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

void run_passes(PreBackwardParams backward, const PostBackwardParams* previous, Call& call) {
  const PostParams* post_params = previous == nullptr ? nullptr : &previous->forward;
  gpu::PendingSums sums;
  const bool is_sm90 = call.backend() == Backend::sm90;
  GateGradients gate{nullptr, backward.grad_y};
  if (!is_sm90 || backward.forward.norm_weight)
    gate = gate_gradients(backward, post_params, sums, call);
  backward.grad_y = gate.grad_y;
  const TokenGradients tokens = coefficient_gradients(backward, gate.grad_gate, sums, call);
  if (is_sm90) {
    sm90::stream_and_fn_gradients(backward, previous, tokens, sums, call);
  } else if (fuses_backward(backward.forward)) {
    fused::run(backward, previous, tokens, sums, call);
  } else {
    stream_and_fn_gradients(backward, tokens.coefficient_grads.in(), sums, call);
  }
  sums.enqueue(call);
}

}  // namespace

void run(const PreBackwardParams& backward, Call& call) { run_passes(backward, nullptr, call); }

void run_fused(const PreBackwardParams& backward, const PostBackwardParams& previous, Call& call) {
  run_passes(backward, &previous, call);
}

}  // namespace hyperfuse::mhc::sm80
