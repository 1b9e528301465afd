// The kernels of `pre` and its backward on any GPU. docs/kernels.md explains them.
#pragma once

#include "mhc/pre/gpu/backward.hpp"

namespace hyperfuse::mhc::sm80 {

// What the forward's first pass leaves for the second.
struct Projected {
  float* parts;  // Each half's part of each token's sums: [tokens, halves, sums_stride(n)]
  int token_splits;
  // These are null unless the first pass also collapses. See pre_fwd_early_collapse.cuh.
  int* tiles_done = nullptr;  // By block.
  int* first_left = nullptr;  // By block and collapsing warp.
};

// With `previous` it runs that `post` too, which needs `fuses_post`.
Projected project(const PreParams& pre, const PostParams* previous, SplitK split_k, Call& call);

// Below, a non-null `previous` means that x is recomputed from that `post`. This needs
// `fuses_backward`. Gradients that several blocks add to are finished by `sums`.

struct GateGradients {
  const float* grad_gate;  // [tokens, n]
  InputPtr grad_y;         // From before the output norm.
};

// Also writes the output norm's weight gradient.
GateGradients gate_gradients(const PreBackwardParams& backward, const PostParams* previous,
                             gpu::PendingSums& sums, Call& call);

// Also writes the gradients of `scale`, `base` and a given gate. A null `grad_gate` is left to
// sm90's kernel.
TokenGradients coefficient_gradients(const PreBackwardParams& backward, const float* grad_gate,
                                     gpu::PendingSums& sums, Call& call);

// The gradients of x and `fn`, for any call.
void stream_and_fn_gradients(const PreBackwardParams& backward, InputPtr coefficient_grads,
                             gpu::PendingSums& sums, Call& call);

namespace fused {
// The same on the tensor cores, where `fuses_backward` holds. With `previous`, it also runs the
// backward of `post`.
void run(const PreBackwardParams& backward, const PostBackwardParams* previous,
         const TokenGradients& tokens, gpu::PendingSums& sums, Call& call);
}  // namespace fused

}  // namespace hyperfuse::mhc::sm80
