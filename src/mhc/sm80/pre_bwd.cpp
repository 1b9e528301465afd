// The step's backward: a pass for the gate's gradient, each token's coefficients, and then the
// gradients of the streams and of `fn`.
#include "mhc/backends.hpp"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::cuda {
namespace {

void run_passes(StepBackward backward, const MixBackward* previous, Call& call) {
  const Mix* mix = previous == nullptr ? nullptr : &previous->mix;
  const GateGradients gate = gate_gradients(backward, mix, call);
  backward.grad_y = gate.grad_y;
  const In adjoints = coefficient_gradients(backward, gate.grad_gate, call);
  if (!fuses_backward(backward.step)) return stream_and_fn_gradients(backward, adjoints, call);
  bands::run(backward, previous, adjoints, call);
}

}  // namespace

bool fuses_backward(const Extent& extent) {
  return extent.dtype == DType::bfloat16 && extent.streams == 4 && extent.width % 8 == 0;
}

void run(const StepBackward& backward, Call& call) { run_passes(backward, nullptr, call); }

void run_fused(const StepBackward& backward, const MixBackward& previous, Call& call) {
  run_passes(backward, &previous, call);
}

}  // namespace hyperfuse::mhc::cuda
