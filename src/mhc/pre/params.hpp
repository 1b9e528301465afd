// Checked calls of `pre`, `head` and their backwards, and what each back end has for them.
#pragma once

#include "mhc/post/params.hpp"

namespace hyperfuse::mhc {

// Projection, coefficients and collapse: every form of `pre`, `head`, and `collapse` with the norm.
struct PreParams : ProblemShape {
  InputPtr x = {}, fn = {}, scale = {}, base = {};
  int scales = 3;  // How many of the gate, `post` and `comb` have rows in `fn` and `base`.
  InputPtr given_gate = {};
  InputPtr norm_weight = {};
  bool norm_weight_is_narrow = false;  // It holds `dtype`.
  OutputPtr y = {}, post = {}, comb = {}, next_gate = {};
  OutputPtr saved = {};  // The sums, for the backward.
  int sinkhorn_iters = 1;
  Scalar eps = {}, norm_eps = {}, post_mult = {}, post_eps = {}, out_norm_eps = {};
  bool eps_after_softmax = true, norm_eps_inside_sqrt = true;

  template <class Real>
  HF_HOST_DEVICE Iteration<Real> iteration() const {
    return {sinkhorn_iters, eps.as<Real>(), eps_after_softmax};
  }

  DType norm_weight_dtype() const {
    return norm_weight_is_narrow ? dtype : coefficient_dtype(dtype);
  }
  HF_HOST_DEVICE bool projects() const { return scales > 0; }
  HF_HOST_DEVICE bool has_post() const { return scales > 1; }
  HF_HOST_DEVICE bool has_comb() const { return scales > 2; }
  HF_HOST_DEVICE int rows() const { return has_comb() ? mix_count(streams) : scales * streams; }
};

struct PreBackwardParams {
  PreParams forward;
  InputPtr saved = {}, grad_y = {}, grad_post = {}, grad_comb = {}, grad_next_gate = {};
  InputPtr grad_x_from_later = {};  // Added to grad_x.
  OutputPtr grad_x = {}, grad_fn = {}, grad_scale = {}, grad_base = {};
  OutputPtr grad_given_gate = {}, grad_norm_weight = {};
  bool grad_is_wide = false;  // `grad_x` holds the coefficient type.
};

// Each of these queues its work on the call. With `previous`, `pre.x` is that `post`'s x_new.
namespace reference {
void run(const PreParams& pre, Call& call);
void run(const PreBackwardParams& backward, Call& call);
}  // namespace reference

namespace cpu {
void run(const PreParams& pre, Call& call, const PostParams* previous);
// With `previous`, `backward`'s x and grad_x are not used, nor is its own grad_x_new.
void run(const PreBackwardParams& backward, Call& call, const PostBackwardParams* previous);
}  // namespace cpu

namespace sm80 {
// `previous` needs `fuses_post`. sm80/pre.hpp has the steps of the backward.
void run(const PreParams& pre, Call& call, const PostParams* previous);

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
}  // namespace sm80

namespace sm90 {
// Whether the GPU has room for a cluster. The shape must be one that the kernel serves.
bool cluster_fits(const ProblemShape& shape, int device);
// If the stream's green context is too small for a cluster, `fallback` runs instead.
void run(const PreParams& pre, const PostParams* previous, const Call::Work& fallback, Call& call);

inline constexpr int kBackwardColumns = 256;  // Of a block.
inline constexpr int kMaxBackwardTiles = 32;
}  // namespace sm90

}  // namespace hyperfuse::mhc
