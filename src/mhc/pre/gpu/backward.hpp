// What the kernels of `pre`'s backward hand to one another.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/sum_parts.hpp"
#include "mhc/pre/gpu/split_k.hpp"
#include "mhc/pre/params.hpp"

namespace hyperfuse::mhc {

// A token's results are linear in each entry of its grad_gate. These are the slopes of that row's
// term and dot, of `x_factor`, and of the term for the gate's scale. See formulas/backward.hpp.
struct alignas(kAlignment) GateSlopes {
  float term, dot, x_factor, scale_term;
};

// For one stream of a token: the output norm's 1 / RMS, and the normalised y's dot product with it.
struct alignas(8) OutNormTerms {
  float factor, y_dot;
};

// No arithmetic gives this NaN.
inline constexpr std::uint32_t kAbsentPart = 0xFFFFFFFFU;

// A column tile's part of a token's gradients of `post` and then `comb`, padded to whole vectors.
HF_HOST_DEVICE constexpr int post_part_stride(int streams) {
  return round_up((streams + 1) * streams, 4);
}

struct TokenGradients {
  OutputPtr coefficient_grads;  // One CoefficientGrads<padded_streams(n), float> a token.
  float* terms = nullptr;       // [weight_terms(n), tokens]
  // These two are set if grad_gate was taken as zero, for the next kernel to add.
  GateSlopes* gate_slopes = nullptr;    // [tokens, n]
  std::uint32_t* gate_parts = nullptr;  // [tokens, column tiles, n], all kAbsentPart.
  OutNormTerms* out_norm = nullptr;     // [tokens, n], with those two if there is an output norm.
};

// The grid of a kernel for the gradients of the streams and `fn`. A block has one tile of columns,
// and every `token_splits`th tile of tokens. It writes its parts of the sums over either axis.
struct StreamGradientParams {
  PreBackwardParams backward;
  PostBackwardParams previous;  // Its `forward.h` is null without a `post`.
  InputPtr x;                   // These two are from before any `post`.
  OutputPtr grad_x;
  TokenGradients tokens;
  int column_tiles, token_splits;
  float* fn_parts;    // [token splits, rows, n d], or null.
  float* post_parts;  // [tokens, column tiles, post_part_stride(n)]

  // Blocks hold `fn` and its gradient, so there is one wave of `resident_blocks` if possible.
  static StreamGradientParams plan(const PreBackwardParams& backward,
                                   const PostBackwardParams* previous, const TokenGradients& tokens,
                                   int tile_columns, int resident_blocks, gpu::PendingSums& sums,
                                   Call& call) {
    const PreParams& pre = backward.forward;
    const int n = pre.streams;
    const auto column_tiles = static_cast<int>(ceil_div(pre.width, tile_columns));
    const auto token_splits = static_cast<int>(std::clamp<std::int64_t>(
        resident_blocks / column_tiles, 1, ceil_div(pre.tokens, 4 * kTokensPerTile)));
    const gpu::PartialSums fn_parts(backward.grad_fn, 1, token_splits, pre.rows() * n * pre.width,
                                    call);
    fn_parts.add_to(sums);
    StreamGradientParams params{backward, {},           pre.x,        backward.grad_x,
                                tokens,   column_tiles, token_splits, fn_parts.values(),
                                nullptr};
    if (previous == nullptr) return params;
    params.previous = *previous;
    params.x = previous->forward.x;
    params.grad_x = previous->grad_x;
    params.post_parts = call.scratch<float>(pre.tokens * column_tiles * post_part_stride(n));
    sums.add({params.post_parts, pre.tokens, column_tiles, post_part_stride(n)},
             {previous->grad_post, 0, n},
             {previous->grad_comb, n, previous->forward.comb ? n * n : 0});
    return params;
  }

  HF_HOST_DEVICE bool has_post() const { return static_cast<bool>(previous.forward.h); }
  std::int64_t blocks() const { return std::int64_t{column_tiles} * token_splits; }
};

namespace sm90 {
// The last step of the backward. It also computes grad_gate, and goes through the output norm.
void stream_and_fn_gradients(const PreBackwardParams& backward, const PostBackwardParams* previous,
                             const TokenGradients& tokens, gpu::PendingSums& sums, Call& call);
}  // namespace sm90

}  // namespace hyperfuse::mhc
