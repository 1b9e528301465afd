// Checked mHC calls as the back ends see them: contiguous arrays, the leading axes flattened.
// Arrays with a d axis hold `dtype`, and the others its coefficient type.
#pragma once

#include <cstdint>

#include "core/pointer.hpp"
#include "core/portable.hpp"
#include "hyperfuse/mhc.hpp"

namespace hyperfuse::mhc {

inline constexpr int kMaxStreams = 8;
inline constexpr int kMaxSinkhornIters = 100;

// M, the rows of `fn`: n for the gate, n for `post`, n n for `comb`.
HF_HOST_DEVICE constexpr int mix_count(int streams) { return (2 + streams) * streams; }

// A token's *sums* are its M dot products with `fn`, then its sum of squares, in whole float4s.
HF_HOST_DEVICE constexpr int sums_stride(int streams) { return saved_size(streams); }

// Sinkhorn's settings. `eps` is in every divisor. The softmax has it either added afterwards, or in
// its divisor too.
template <class Real>
struct Iteration {  // NOLINT(clang-analyzer-optin.performance.Padding): it is never stored.
  int iters;
  Real eps;
  bool eps_after_softmax;
};

struct ProblemShape {
  DType dtype;
  std::int64_t tokens;
  int streams;
  std::int64_t width;
};

// `post`.
struct PostParams : ProblemShape {
  InputPtr h, x, post;
  InputPtr comb;  // Null for the identity, which has no gradient.
  OutputPtr x_new = {};

  // The rows of a token's weights that are in memory: `post`, then those of `comb`.
  HF_HOST_DEVICE int weight_rows() const { return comb ? 1 + streams : 1; }

  template <class Stored>
  HF_HOST_DEVICE Stored comb_at(std::int64_t token, int i, int j) const {
    return comb ? comb.as<Stored>()[(token * streams + i) * streams + j]
                : static_cast<Stored>(i == j);
  }
};

struct PostBackwardParams {
  PostParams forward;
  InputPtr grad_x_new;
  OutputPtr grad_h, grad_x, grad_post, grad_comb;
  bool grad_is_wide = false;  // `grad_x_new` holds the coefficient type.
};

// Projection, coefficients and collapse: every form of `pre`, and `head`.
struct PreParams : ProblemShape {
  InputPtr x = {}, fn = {}, scale = {}, base = {};
  int scales = 3;  // `fn` and `base` have the rows of so many of the gate, `post` and `comb`.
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

// Weighted broadcast and reduction between a token's `row` and its `streams`: `collapse`,
// `distribute`, `broadcast` and their gradients. Each result is optional.
struct BroadcastParams {
  DType row_dtype, streams_dtype;
  std::int64_t tokens, count, width;
  InputPtr weights;             // [tokens, count]
  bool shared_weights = false;  // Then they and `dots` have no token axis.
  InputPtr row = {};            // [tokens, width]
  InputPtr streams = {};        // [tokens, count, width]
  OutputPtr copies = {};        // weights[j] row
  OutputPtr sum = {};           // The sum over j of weights[j] streams[j].
  OutputPtr dots = {};          // streams[j] . row
};

// The forward, or with `grad_comb` the backward.
struct SinkhornParams {
  DType dtype;
  std::int64_t matrices;
  int streams;
  int iters = 1;
  Scalar eps = {};
  InputPtr logits;
  InputPtr grad_comb = {};
  OutputPtr result = {};
  bool eps_after_softmax = true;

  template <class Real>
  HF_HOST_DEVICE Iteration<Real> iteration() const {
    return {iters, eps.as<Real>(), eps_after_softmax};
  }
};

// Calls body<N>() with N = `streams`.
template <int N = 1, class Body>
void with_streams(int streams, Body body) {
  if constexpr (N < kMaxStreams) {
    if (streams != N) return with_streams<N + 1>(streams, body);
  }
  body.template operator()<N>();
}

}  // namespace hyperfuse::mhc
