// The cp.async loads of pre_bwd_fused.cu: a stage is 8 tokens by one column tile.
#pragma once

#include "gpu/vector.cuh"
#include "mhc/formulas/backward.hpp"
#include "mhc/gpu/projection.cuh"
#include "ptx/async_copy.cuh"

namespace hyperfuse::mhc::sm80::fused {

using T = gpu::bf16;

inline constexpr int kStreams = 4;
inline constexpr int kWarps = 4;  // Each has one chunk of the column tile.
inline constexpr int kThreads = kWarps * gpu::kWarpSize;
inline constexpr int kTileColumns = kWarps * kChunkColumns;
inline constexpr int kPostWeights = (kStreams + 1) * kStreams;

using TokenGrads = CoefficientGrads<kStreams, float>;

struct Params {
  PreBackwardParams backward;
  PostBackwardParams previous;
  const TokenGrads* coefficient_grads;
  float* fn_parts;    // [token splits, rows, n d], or null.
  float* post_parts;  // [tokens, bands, kPostWeights]
  int column_tiles;
};

// Row indices within LoadedToken. The last two exist only with `post`.
inline constexpr int kXRows = 0;
inline constexpr int kGradYRow = kStreams;
inline constexpr int kHRow = kGradYRow + 1;
inline constexpr int kLaterRows = kHRow + 1;

// The padding puts neighbouring tokens, which a warp reads together, in different banks.
template <bool kPost>
struct LoadedToken {
  T rows[kPost ? kLaterRows + kStreams : kHRow][kTileColumns];
  TokenGrads token_grads;
  float post_weights[kPostWeights];  // `post`, then `comb`.
  std::byte padding[112];
};
static_assert(sizeof(LoadedToken<true>) % 128 == 64 && sizeof(LoadedToken<false>) % 128 == 64);

// Issues this thread's copies for one token of a stage. Out-of-range tokens and columns are zeros.
template <bool kPost>
HF_DEVICE void start_loading(const Params& params, LoadedToken<kPost> (&tile)[kTokensPerTile],
                             std::int64_t first_token, std::int64_t first_column) {
  constexpr int kLanes = kThreads / kTokensPerTile;
  const PreBackwardParams& backward = params.backward;
  const PostParams& post_params = params.previous.forward;
  const std::int64_t width = backward.forward.width;
  const unsigned thread = threadIdx.x;
  const auto lane = static_cast<int>(thread % kLanes);
  const std::int64_t token = first_token + thread / kLanes;
  const std::int64_t column = first_column + lane * kLaneColumns;
  const bool exists = token >= 0 && token < backward.forward.tokens;
  LoadedToken<kPost>& loaded = tile[thread / kLanes];

  // The first lanes copy 16 bytes each of the coefficient gradients, and the next of `post` and
  // `comb`.
  constexpr int kGradLanes = sizeof(TokenGrads) / kAlignment;
  const int weight_row = lane - kGradLanes;
  const float* weights =
      weight_row == 0 ? post_params.post.as<float>() + token * kStreams
                      : post_params.comb.as<float>() + (token * kStreams + weight_row - 1) * 4;
  const float* source = weight_row < 0 ? params.coefficient_grads[token].dots + 4 * lane : weights;
  const int bytes = weight_row == -1 ? sizeof(TokenGrads::x_factor) : kAlignment;
  if (weight_row < (kPost ? kStreams + 1 : 0)) {
    ptx::cp_async(exists ? bytes : 0, reinterpret_cast<float4*>(&loaded.token_grads) + lane,
                  source);
  }

  const auto copy_rows = [&](int first, int count, InputPtr array) {
    HF_UNROLL
    for (int i = 0; i < count; ++i) {
      ptx::cp_async_or_zero(exists && column < width && array,
                            &loaded.rows[first + i][lane * kLaneColumns],
                            array.as<T>() + (token * count + i) * width + column);
    }
  };
  copy_rows(kXRows, kStreams, kPost ? post_params.x : backward.forward.x);
  copy_rows(kGradYRow, 1, backward.grad_y);
  if constexpr (kPost) {
    copy_rows(kHRow, 1, post_params.h);
    copy_rows(kLaterRows, kStreams, backward.grad_x_from_later);
  }
  ptx::cp_async_commit();
}

}  // namespace hyperfuse::mhc::sm80::fused
