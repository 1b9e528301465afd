// What each back end offers to the dispatch. Each function queues its work on the call, and has at
// least one token.
#pragma once

#include "core/call.hpp"
#include "mhc/params.hpp"

namespace hyperfuse::mhc {

namespace reference {
void run(const Step& step, Call& call);
void run(const StepBackward& backward, Call& call);
void run(const Mix& mix, Call& call);
void run(const MixBackward& backward, Call& call);
void run(const Fan& fan, Call& call);
void run(const Sinkhorn& problem, Call& call);
}  // namespace reference

// avx2 and avx512. With `previous`, the step's x is what that writes.
namespace cpu {
void run(const Step& step, Call& call, const Mix* previous = nullptr);
void run(const StepBackward& backward, Call& call);
void run_fused(const StepBackward& backward, const MixBackward& previous, Call& call);
void run(const Mix& mix, Call& call);
void run(const MixBackward& backward, Call& call);
void run(const Fan& fan, Call& call);
void run(const Sinkhorn& problem, Call& call);
}  // namespace cpu

namespace cuda {
void run(const Step& step, Call& call);
void run(const StepBackward& backward, Call& call);
void run(const Mix& mix, Call& call);
void run(const MixBackward& backward, Call& call);
void run(const Fan& fan, Call& call);
void run(const Sinkhorn& problem, Call& call);

// Whether the backward of post_pre can run with no x_new and no gradient of it in memory.
bool fuses_backward(const Extent& extent);
// `backward` has no x and no grad_x, and `previous` no grad_x_new.
void run_fused(const StepBackward& backward, const MixBackward& previous, Call& call);
}  // namespace cuda

namespace sm90 {
// Where it does not, the `cuda` step is the faster or the only one. Both give the same bits.
bool suits_step(const Extent& extent, int device);
// fp16's two parts leave no registers for `post`.
constexpr bool fuses_post(DType dtype) { return dtype == DType::bfloat16; }
// With `previous`, the step's x is what that writes. A stream that has only a part of the GPU (a
// green context's) may have no room for a cluster, and then runs `otherwise`.
void run(const Step& step, const Mix* previous, const Call::Work& otherwise, Call& call);
}  // namespace sm90

// On the best back end that serves every shape on the call's device.
template <class Problem>
void run_portably(const Problem& problem, DType dtype, Call& call) {
  if constexpr (kCudaBuilt) {
    if (call.on_gpu()) return cuda::run(problem, call);
  }
  call.is_vectorised(dtype) ? cpu::run(problem, call) : reference::run(problem, call);
}

}  // namespace hyperfuse::mhc
