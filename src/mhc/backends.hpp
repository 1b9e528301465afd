// What each back end offers to the dispatch. Each function queues its work on the call, and has at
// least one token.
#pragma once

#include "core/call.hpp"
#include "mhc/params.hpp"

namespace hyperfuse::mhc {

namespace reference {
void run(const PreParams& pre, Call& call);
void run(const PreBackwardParams& backward, Call& call);
void run(const PostParams& params, Call& call);
void run(const PostBackwardParams& backward, Call& call);
void run(const BroadcastParams& params, Call& call);
void run(const SinkhornParams& problem, Call& call);
}  // namespace reference

// avx2 and avx512. With `previous`, `pre.x` is that one's x_new.
namespace cpu {
void run(const PreParams& pre, Call& call, const PostParams* previous = nullptr);
void run(const PreBackwardParams& backward, Call& call);
void run_fused(const PreBackwardParams& backward, const PostBackwardParams& previous, Call& call);
void run(const PostParams& params, Call& call);
void run(const PostBackwardParams& backward, Call& call);
void run(const BroadcastParams& params, Call& call);
void run(const SinkhornParams& problem, Call& call);
}  // namespace cpu

namespace sm80 {
void run(const PreParams& pre, Call& call);
void run(const PreBackwardParams& backward, Call& call);
void run(const PostParams& params, Call& call);
void run(const PostBackwardParams& backward, Call& call);
void run(const BroadcastParams& params, Call& call);
void run(const SinkhornParams& problem, Call& call);

// Whether the backward of post_pre can run with no x_new and no gradient of it in memory.
bool fuses_backward(const ProblemShape& extent);
// `backward`'s x and grad_x, and `previous`'s grad_x_new, are not used.
void run_fused(const PreBackwardParams& backward, const PostBackwardParams& previous, Call& call);
}  // namespace sm80

namespace sm90 {
// Both GPU back ends give the same bits, so the choice may depend on the batch.
bool supports_pre(const ProblemShape& extent, int device);
// Splitting fp16 into two bf16 leaves no registers for `post`.
constexpr bool fuses_post(DType dtype) { return dtype == DType::bfloat16; }
// With `previous`, `pre.x` is that one's x_new. If the stream's green context is too small for a
// cluster, `fallback` runs instead.
void run(const PreParams& pre, const PostParams* previous, const Call::Work& fallback, Call& call);
}  // namespace sm90

// On the best back end that serves every shape on the call's device.
template <class Problem>
void run_portably(const Problem& problem, DType dtype, Call& call) {
  if constexpr (kCudaBuilt) {
    if (call.on_gpu()) return sm80::run(problem, call);
  }
  call.is_vectorised(dtype) ? cpu::run(problem, call) : reference::run(problem, call);
}

}  // namespace hyperfuse::mhc
