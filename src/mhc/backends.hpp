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
// `previous` needs `fuses_post`.
void run(const PreParams& pre, Call& call, const PostParams* previous = nullptr);
void run(const PreBackwardParams& backward, Call& call);
void run(const PostParams& params, Call& call);
void run(const PostBackwardParams& backward, Call& call);
void run(const BroadcastParams& params, Call& call);
void run(const SinkhornParams& problem, Call& call);

// With 4 streams of 16 bits, three blocks would each repeat `post`, which is slower than its own
// kernel.
constexpr bool fuses_post(const ProblemShape& shape) {
  return shape.width % 8 == 0 &&
         (shape.streams == 2 || (shape.streams == 4 && shape.dtype == DType::float32));
}

// Whether the backward of post_pre can run with no x_new and no gradient of it in memory.
constexpr bool fuses_backward(const ProblemShape& shape) {
  return shape.width % 8 == 0 && (shape.streams == 2 || shape.streams == 4) &&
         shape.dtype != DType::float32;
}
// `backward`'s x and grad_x, and `previous`'s grad_x_new, are not used.
void run_fused(const PreBackwardParams& backward, const PostBackwardParams& previous, Call& call);
}  // namespace sm80

namespace sm90 {
// Whether the GPU has room for a cluster. The width must be one that the kernel serves.
bool cluster_fits(std::int64_t width, int device);
// With `previous`, `pre.x` is that one's x_new. If the stream's green context is too small for a
// cluster, `fallback` runs instead.
void run(const PreParams& pre, const PostParams* previous, const Call::Work& fallback, Call& call);
}  // namespace sm90

// Queues the general kernel of the call's back end. sm90 has none of its own.
template <class Params>
void dispatch(const Params& params, Call& call) {
  switch (call.backend()) {
    case Backend::reference:
      return reference::run(params, call);
    case Backend::avx2:
    case Backend::avx512:
      return cpu::run(params, call);
    case Backend::cuda:
    case Backend::sm90:
      if constexpr (kCudaBuilt) sm80::run(params, call);
  }
}

// For an operator that has only general kernels.
template <class Params>
void choose_and_dispatch(std::string_view kernel, const Params& params, DType dtype, Call& call) {
  call.choose(choose_general_kernel(kernel, dtype, call.limit()));
  dispatch(params, call);
}

}  // namespace hyperfuse::mhc
