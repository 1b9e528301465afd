// The tiles that grad_bands.cu works on, 8 tokens by a band of columns, and their way from memory.
#pragma once

#include "gpu/vector.cuh"
#include "mhc/formulas/backward.hpp"
#include "mhc/gpu/projection.cuh"
#include "ptx/async_copy.cuh"

namespace hyperfuse::mhc::cuda::bands {

using T = gpu::bf16;

inline constexpr int kStreams = 4;
inline constexpr int kWarps = 4;  // Each has one chunk of the band.
inline constexpr int kThreads = kWarps * gpu::kWarpSize;
inline constexpr int kBandColumns = kWarps * kChunkColumns;
inline constexpr int kMixWeights = (kStreams + 1) * kStreams;

using TokenAdjoint = Adjoint<kStreams, float>;

struct Params {
  StepBackward backward;
  MixBackward previous;
  const TokenAdjoint* adjoints;
  float* fn_parts;   // [shares, rows, n d], or null.
  float* mix_parts;  // [tokens, bands, kMixWeights]
  int bands;
};

// A token's rows. The last two kinds come only with `post`.
inline constexpr int kXRows = 0;
inline constexpr int kGradYRow = kStreams;
inline constexpr int kHRow = kGradYRow + 1;
inline constexpr int kLaterRows = kHRow + 1;

// The padding puts neighbouring tokens, which a warp reads together, in different banks.
template <bool kPost>
struct LoadedToken {
  T rows[kPost ? kLaterRows + kStreams : kHRow][kBandColumns];
  TokenAdjoint adjoint;
  float mix_weights[kMixWeights];  // `post`, then `comb`.
  std::byte padding[112];
};
static_assert(sizeof(LoadedToken<true>) % 128 == 64 && sizeof(LoadedToken<false>) % 128 == 64);

// A thread's copies for one place in a tile. Tokens and columns that do not exist come as zeros.
template <bool kPost>
HF_DEVICE void start_loading(const Params& params, LoadedToken<kPost> (&tile)[kTokensPerTile],
                             std::int64_t first_token, std::int64_t band_start) {
  constexpr int kLanes = kThreads / kTokensPerTile;
  const StepBackward& backward = params.backward;
  const Mix& mix = params.previous.mix;
  const std::int64_t width = backward.step.width;
  const unsigned thread = threadIdx.x;
  const auto lane = static_cast<int>(thread % kLanes);
  const std::int64_t token = first_token + thread / kLanes;
  const std::int64_t column = band_start + lane * kLaneColumns;
  const bool exists = token >= 0 && token < backward.step.tokens;
  LoadedToken<kPost>& loaded = tile[thread / kLanes];

  // The first lanes have a vector each of the adjoint, and the next of the mix's weights.
  constexpr int kAdjointLanes = sizeof(TokenAdjoint) / kAlignment;
  const int mix_row = lane - kAdjointLanes;
  const float* weights = mix_row == 0 ? mix.post.as<float>() + token * kStreams
                                      : mix.comb.as<float>() + (token * kStreams + mix_row - 1) * 4;
  const float* source = mix_row < 0 ? params.adjoints[token].dots + 4 * lane : weights;
  const int bytes = mix_row == -1 ? sizeof(TokenAdjoint::x_factor) : kAlignment;
  if (mix_row < (kPost ? kStreams + 1 : 0)) {
    ptx::copy_start(exists ? bytes : 0, reinterpret_cast<float4*>(&loaded.adjoint) + lane, source);
  }

  const auto copy_rows = [&](int first, int count, In array) {
    HF_UNROLL
    for (int i = 0; i < count; ++i) {
      ptx::copy_or_zero(exists && column < width && array,
                        &loaded.rows[first + i][lane * kLaneColumns],
                        array.as<T>() + (token * count + i) * width + column);
    }
  };
  copy_rows(kXRows, kStreams, kPost ? mix.x : backward.step.x);
  copy_rows(kGradYRow, 1, backward.grad_y);
  if constexpr (kPost) {
    copy_rows(kHRow, 1, mix.h);
    copy_rows(kLaterRows, kStreams, backward.grad_x_from_later);
  }
  ptx::commit_copies();
}

}  // namespace hyperfuse::mhc::cuda::bands
