// `pre`'s backward: the gate's gradient, then the coefficients', then those of the streams and
// `fn`.
#include "mhc/backends.hpp"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

void run_passes(PreBackwardParams backward, const PostBackwardParams* previous, Call& call) {
  const PostParams* post_params = previous == nullptr ? nullptr : &previous->forward;
  gpu::PendingSums sums;
  const GateGradients gate = gate_gradients(backward, post_params, sums, call);
  backward.grad_y = gate.grad_y;
  const InputPtr coefficient_grads = coefficient_gradients(backward, gate.grad_gate, sums, call);
  if (fuses_backward(backward.forward)) {
    fused::run(backward, previous, coefficient_grads, sums, call);
  } else {
    stream_and_fn_gradients(backward, coefficient_grads, sums, call);
  }
  sums.enqueue(call);
}

}  // namespace

void run(const PreBackwardParams& backward, Call& call) { run_passes(backward, nullptr, call); }

void run_fused(const PreBackwardParams& backward, const PostBackwardParams& previous, Call& call) {
  run_passes(backward, &previous, call);
}

}  // namespace hyperfuse::mhc::sm80
