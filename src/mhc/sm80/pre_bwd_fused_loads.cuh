// The cp.async loads of pre_bwd_fused.cu: a stage is 8 tokens by one column tile.
#pragma once

#include "mhc/formulas/backward.hpp"
#include "mhc/gpu/columns.cuh"
#include "mhc/gpu/projection.cuh"

namespace hyperfuse::mhc::sm80::fused {

inline constexpr int kWarps = 4;  // Each has one chunk of the column tile.
inline constexpr int kThreads = kWarps * gpu::kWarpSize;
inline constexpr int kTileColumns = kWarps * kChunkColumns;

using TokenGrads = CoefficientGrads<4, float>;

template <class Element, int kStreamCount, bool kFusesPost>
struct Config {
  using T = Element;
  static constexpr int kStreams = kStreamCount;
  static constexpr bool kPost = kFusesPost;
  static constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
  static constexpr int kPostWeights = round_up((kStreams + 1) * kStreams, 4);
  static constexpr int kStages = kPost ? 2 : 3;
  static constexpr int kBlocksPerMultiprocessor = kStreams == 4 ? 2 : 4;

  // Row indices within LoadedToken, after those of x. The last two exist only with `post`.
  static constexpr int kGradYRow = kStreams;
  static constexpr int kHRow = kGradYRow + 1;
  static constexpr int kLaterRows = kHRow + 1;
  static constexpr int kRows = kPost ? kLaterRows + kStreams : kHRow;
};

struct Params {
  PreBackwardParams backward;
  PostBackwardParams previous;
  const TokenGrads* coefficient_grads;
  float* fn_parts;    // [token splits, rows, n d], or null.
  float* post_parts;  // [tokens, column tiles, kPostWeights]
  int column_tiles;
};

// The padding puts neighbouring tokens, which a warp reads together, in different banks.
template <class C>
struct LoadedToken {
  typename C::T rows[C::kRows][kTileColumns];
  TokenGrads token_grads;
  float post_weights[C::kStreams + 1][C::kStreams];  // `post`, then `comb`.
  std::byte padding[(192 - sizeof(post_weights)) % 128];
};

// Issues this thread's copies for one token of a stage. Out-of-range tokens and columns are zeros.
template <class C>
HF_DEVICE void start_loading(const Params& params, LoadedToken<C> (&tile)[kTokensPerTile],
                             std::int64_t first_token, std::int64_t first_column) {
  static_assert(sizeof(LoadedToken<C>) % 128 == 64);
  constexpr int kLanes = kThreads / kTokensPerTile;
  const PreBackwardParams& backward = params.backward;
  const PostParams& post_params = params.previous.forward;
  const std::int64_t width = backward.forward.width;
  const unsigned thread = threadIdx.x;
  const auto lane = static_cast<int>(thread % kLanes);
  const std::int64_t token = first_token + thread / kLanes;
  const std::int64_t column = first_column + lane * kLaneColumns;
  const bool exists = token >= 0 && token < backward.forward.tokens;
  LoadedToken<C>& loaded = tile[thread / kLanes];

  constexpr int kGradLanes = sizeof(TokenGrads) / kAlignment;
  const int bytes = lane == kGradLanes - 1 ? sizeof(TokenGrads::x_factor) : kAlignment;
  if (lane < kGradLanes) {
    ptx::cp_async(exists ? bytes : 0, reinterpret_cast<float4*>(&loaded.token_grads) + lane,
                  params.coefficient_grads[token].dots + 4 * lane);
  }
  if (C::kPost && lane <= C::kStreams)
    copy_weight_row<C::kStreams>(loaded.post_weights, post_params, token, lane, exists);

  const auto copy_rows = [&](int first, int count, InputPtr array) {
    HF_UNROLL
    for (int i = 0; i < count; ++i) {
      ptx::cp_async_or_zero(exists && column < width && array,
                            &loaded.rows[first + i][lane * kLaneColumns],
                            array.as<typename C::T>() + (token * count + i) * width + column);
    }
  };
  copy_rows(0, C::kStreams, C::kPost ? post_params.x : backward.forward.x);
  copy_rows(C::kGradYRow, 1, backward.grad_y);
  if constexpr (C::kPost) {
    copy_rows(C::kHRow, 1, post_params.h);
    copy_rows(C::kLaterRows, C::kStreams, backward.grad_x_from_later);
  }
  ptx::cp_async_commit();
}

}  // namespace hyperfuse::mhc::sm80::fused
