// What each back end offers to the dispatch. Each function queues its work on the call, and has at
// least one token.
#pragma once

#include "core/call.hpp"
#include "mhc/params.hpp"

namespace hyperfuse::gpu {
class PendingSums;
}  // namespace hyperfuse::gpu

namespace hyperfuse::mhc {

struct TokenGradients;

namespace reference {
void run(const PreParams& pre, Call& call);
void run(const PreBackwardParams& backward, Call& call);
void run(const PostParams& params, Call& call);
void run(const PostBackwardParams& backward, Call& call);
void run(const BroadcastParams& params, Call& call);
void run(const SinkhornParams& problem, Call& call);
}  // namespace reference

// avx2, avx512 and neon. With `previous`, `pre.x` is that one's x_new.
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

// The limit keeps offsets within a token in 32 bits.
constexpr bool is_vectorised(const ProblemShape& shape) {
  return shape.width % 8 == 0 && shape.width <= 1 << 20;
}

constexpr bool fuses_post(const ProblemShape& shape) {
  return is_vectorised(shape) && (shape.streams == 2 || shape.streams == 4 || shape.streams == 8);
}

// Whether the backward of post_pre can run with no x_new and no gradient of it in memory.
// It counts rows in 32 bits.
constexpr bool fuses_backward(const ProblemShape& shape) {
  return is_vectorised(shape) && shape.tokens <= 1 << 28 &&
         (shape.streams <= 4 || shape.dtype != DType::float32);
}
// `backward`'s x and grad_x, and `previous`'s grad_x_new, are not used.
void run_fused(const PreBackwardParams& backward, const PostBackwardParams& previous, Call& call);
}  // namespace sm80

namespace sm90 {
// Whether the GPU has room for a cluster. The shape must be one that the kernel serves.
bool cluster_fits(const ProblemShape& shape, int device);
// With `previous`, `pre.x` is that one's x_new. If the stream's green context is too small for a
// cluster, `fallback` runs instead.
void run(const PreParams& pre, const PostParams* previous, const Call::Work& fallback, Call& call);

inline constexpr int kBackwardColumns = 256;  // Of a block.
inline constexpr int kMaxBackwardTiles = 32;
// The last step of sm80's backward, which may leave grad_gate to it.
void stream_and_fn_gradients(const PreBackwardParams& backward, const PostBackwardParams* previous,
                             const TokenGradients& tokens, gpu::PendingSums& sums, Call& call);
}  // namespace sm90

// Queues the general kernel of the call's back end. sm90's are steps of sm80's.
template <class Params>
void dispatch(const Params& params, Call& call) {
  switch (call.backend()) {
    case Backend::reference:
      return reference::run(params, call);
    case Backend::avx2:
    case Backend::avx512:
    case Backend::neon:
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
