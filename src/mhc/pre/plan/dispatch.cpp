// Queues the kernels that choose_kernel.cpp picks.
#include <utility>

#include "mhc/pre/plan/choose_kernel.hpp"
#include "mhc/pre/sm80/pre.hpp"

namespace hyperfuse::mhc {
namespace {

void enqueue(Forward kernel, const PreParams& pre, const PostParams* previous, Call& call) {
  if (kernel == Forward::simd) return cpu::run(pre, call, previous);
  if (previous != nullptr && kernel != Forward::two_pass)
    dispatch(*std::exchange(previous, nullptr), call);
  if (kernel == Forward::reference) return reference::run(pre, call);
  if constexpr (kCudaBuilt) sm80::run(pre, call, previous);
}

// On a GPU the gate's gradient comes first, then the coefficients', then those of x and `fn`.
void enqueue(Backward kernel, PreBackwardParams backward, const PostBackwardParams* previous,
             Call& call) {
  if (kernel == Backward::reference) return reference::run(backward, call);
  if (kernel == Backward::simd) return cpu::run(backward, call, previous);
  if constexpr (kCudaBuilt) {
    gpu::PendingSums sums;
    sm80::GateGradients gate{nullptr, backward.grad_y};
    if (kernel != Backward::one_pass)
      gate = sm80::gate_gradients(backward, previous == nullptr ? nullptr : &previous->forward,
                                  sums, call);
    backward.grad_y = gate.grad_y;
    const TokenGradients tokens = sm80::coefficient_gradients(backward, gate.grad_gate, sums, call);
    if (kernel == Backward::unfused) {
      sm80::stream_and_fn_gradients(backward, tokens.coefficient_grads.in(), sums, call);
    } else if (kernel == Backward::fused) {
      sm80::fused::run(backward, previous, tokens, sums, call);
    } else if constexpr (kSm90Built) {
      sm90::stream_and_fn_gradients(backward, previous, tokens, sums, call);
    }
    sums.enqueue(call);
  }
}

// Runs `post` again, and then the two backwards, with x_new and its gradient in scratch.
void enqueue_in_turn(Backward kernel, PreBackwardParams backward, PostBackwardParams previous,
                     Call& call) {
  PreParams& pre = backward.forward;
  const std::int64_t elements = pre.tokens * pre.streams * pre.width;
  previous.forward.x_new = call.scratch(elements, pre.dtype);
  pre.x = previous.forward.x_new.in();
  // Rounding this to 16 bits would dominate the error in the gradients of `post` and `comb`.
  backward.grad_is_wide = previous.grad_is_wide = true;
  backward.grad_x = call.scratch(elements, coefficient_dtype(pre.dtype));
  previous.grad_x_new = backward.grad_x.in();
  dispatch(previous.forward, call);
  enqueue(kernel, backward, nullptr, call);
  dispatch(previous, call);
}

}  // namespace

void run_forward(const PreParams& pre, const PostParams* previous, Call& call) {
  if (pre.tokens == 0) return;
  Chosen<Forward> chosen = pre.projects()
                               ? choose_pre_kernel(pre, previous != nullptr, call.limit(), true)
                               : choose_collapse_kernel(pre.dtype, call.limit());
  if constexpr (kSm90Built) {
    if (chosen.id == Forward::one_pass) {
      call.choose(chosen);
      chosen = choose_pre_kernel(pre, previous != nullptr, call.limit(), false);
      if (sm90::cluster_fits(pre, call.device().index)) {
        const Call::Work fallback = call.plan_fallback([&] {
          call.enqueue([&call, chosen](void* /*stream*/) { call.choose(chosen); });
          enqueue(chosen.id, pre, previous, call);
        });
        return sm90::run(pre, previous, fallback, call);
      }
    }
  }
  call.choose(chosen);
  enqueue(chosen.id, pre, previous, call);
}

void run_backward(const PreBackwardParams& backward, const PostBackwardParams* previous,
                  Call& call) {
  if (backward.forward.tokens == 0) return;
  const Chosen<Backward> chosen = choose_pre_backward_kernel(backward.forward, call.limit());
  call.choose(chosen);
  if (previous != nullptr && (chosen.id == Backward::reference || chosen.id == Backward::unfused))
    return enqueue_in_turn(chosen.id, backward, *previous, call);
  enqueue(chosen.id, backward, previous, call);
}

}  // namespace hyperfuse::mhc
