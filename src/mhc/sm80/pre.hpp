// The kernels that the portable step and its backward are made of. docs/kernels.md has the plan.
#pragma once

#include "core/call.hpp"
#include "mhc/params.hpp"

namespace hyperfuse::mhc::cuda {

// Returns each group's part of each token's sums, [tokens, groups, sums_stride(n)].
const float* project(const Step& step, Call& call);

// Applies the output norm to y in place.
void normalise_y(const Step& step, Call& call);

// The backward's kernels exist for 4 streams and for 8, and pad fewer with zeros.
HF_HOST_DEVICE constexpr int stream_room(int streams) { return streams <= 4 ? 4 : kMaxStreams; }

template <class Body>
void with_stream_room(int streams, Body body) {
  if (stream_room(streams) == 4) return body.template operator()<4>();
  return body.template operator()<kMaxStreams>();
}

// In these, a `previous` means that x is not in memory, but is recomputed from that. It is allowed
// only where `fuses_backward` holds.

struct GateGradients {
  const float* grad_gate;  // [tokens, n]
  In grad_y;               // From before the output norm.
};

// Also writes the output norm's weight gradient.
GateGradients gate_gradients(const StepBackward& backward, const Mix* previous, Call& call);

// Returns an Adjoint<stream_room(n), float> a token. Also writes the gradients of `scale`, `base`
// and a given gate.
In coefficient_gradients(const StepBackward& backward, const float* grad_gate, Call& call);

// The gradients of x and `fn`, for any call.
void stream_and_fn_gradients(const StepBackward& backward, In adjoints, Call& call);

namespace bands {
// The same in one pass on the tensor cores, where `fuses_backward` holds. With `previous`, it goes
// on through `post` and writes that one's gradients.
void run(const StepBackward& backward, const MixBackward* previous, In adjoints, Call& call);
}  // namespace bands

}  // namespace hyperfuse::mhc::cuda
