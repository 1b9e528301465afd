// The cp.async loads of pre_bwd_fused.cu: a stage is 8 tokens by one column tile.
#pragma once

#include "mhc/pre/formulas/backward.hpp"
#include "mhc/pre/gpu/fn_gradient.cuh"
#include "mhc/pre/sm80/pre.hpp"
#include "mhc/pre/sm80/token_copies.cuh"

namespace hyperfuse::mhc::sm80::fused {

inline constexpr int kWarps = kTokensPerTile;
inline constexpr int kThreads = kWarps * gpu::kWarpSize;

// Fewer streams are padded with zeros.
template <class Element, int kStreamCount>
struct Config {
  using T = Element;
  static constexpr int kStreams = kStreamCount;
  static constexpr int kChunks = kWarps / kStreams;
  static constexpr int kColumns = kChunks * kChunkColumns;
  static constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
  static constexpr int kPostWeights = (kStreams + 1) * kStreams;
  static constexpr int kStages = sizeof(T) == 4 ? 3 : 4;
  static constexpr int kBlocksPerMultiprocessor = kStreams > 4 ? 1 : 2;

  // The rows of a token, after those of x.
  static constexpr int kGradYRow = kStreams;
  static constexpr int kHRow = kGradYRow + 1;
  static constexpr int kLaterRows = kHRow + 1;
};

// The paddings put the tokens that a warp reads together in different banks.
template <class C>
struct alignas(kAlignment) TokenRows {
  typename C::T rows[C::kLaterRows + C::kStreams][C::kColumns];
  typename C::T padding[kTokenPadding<typename C::T>];
};

template <class C>
struct TokenCoefficients {
  CoefficientGrads<padded_streams(C::kStreams), float> grads;
  float weights[C::kStreams + 1][C::kStreams];  // `post`, then `comb`.
  std::byte padding[(1024 + 32 - sizeof(grads) - sizeof(weights)) % 128];
};

template <class C>
struct Stage {
  TokenRows<C> tokens[kTokensPerTile];
  TokenCoefficients<C> coefficients[kTokensPerTile];
};

// A warp loads one token of each stage. What is out of range stays zero. Keep it in shared memory.
template <class C>
class TokenLoader {
  using T = typename C::T;
  using Grads = decltype(TokenCoefficients<C>::grads);
  static constexpr int kCount = gpu::kFullVector<T>;
  static constexpr int kRowVectors = C::kColumns / kCount;
  static constexpr int kGradWords = sizeof(Grads) / sizeof(float);
  static constexpr int kXFactor = offsetof(Grads, x_factor) / sizeof(float);

 public:
  // The whole block calls this, and must then synchronise.
  HF_DEVICE void plan(const StreamGradientParams& params, int first_column) {
    rows_.plan([&](int i) { return row_copy(params, first_column, i); });
    const InputPtr grads{params.tokens.coefficient_grads.address};
    grads_.plan([&](int i) { return TokenCopy::of<float>(grads, kGradWords, 4 * i, 4 * i); });
    words_.plan([&](int i) {
      return i < C::kPostWeights
                 ? post_weight_copy<C::kStreams>(params.previous.forward, i, kGradWords)
                 : TokenCopy::of<float>(grads, kGradWords, kXFactor, kXFactor);
    });
  }

  // Zeros, and the identity for an absent `comb`.
  static HF_DEVICE void initialise(Stage<C>& stage, int token_in_tile, int streams) {
    const auto clear = [](auto& object) {
      HF_NO_UNROLL
      for (unsigned i = gpu::lane_index(); i < sizeof(object) / sizeof(uint4); i += gpu::kWarpSize)
        reinterpret_cast<uint4*>(&object)[i] = {};
    };
    clear(stage.tokens[token_in_tile]);
    clear(stage.coefficients[token_in_tile]);
    __syncwarp();
    if (const int i = gpu::lane_index(); i < streams)
      stage.coefficients[token_in_tile].weights[1 + i][i] = 1;
  }

  HF_DEVICE void start(Stage<C>& stage, int token_in_tile, unsigned token) const {
    const auto rows = rows_.read();
    const auto grads = grads_.read();
    const auto words = words_.read();
    rows.start(&stage.tokens[token_in_tile], token);
    grads.start(&stage.coefficients[token_in_tile], token);
    words.start(&stage.coefficients[token_in_tile], token);
  }

 private:
  static HF_DEVICE TokenCopy row_copy(const StreamGradientParams& params, int first_column, int i) {
    const PreBackwardParams& backward = params.backward;
    const std::int64_t width = backward.forward.width;
    const int row = i / kRowVectors;
    const int column = first_column + i % kRowVectors * kCount;
    const auto copy = [&](InputPtr array, int streams, int stream) {
      if (stream >= streams || column >= width) return TokenCopy{};
      return TokenCopy::of<T>(array, streams * width, stream * width + column, i * kCount);
    };
    if (row < C::kGradYRow) return copy(params.x, backward.forward.streams, row);
    if (row == C::kGradYRow) return copy(backward.grad_y, 1, 0);
    if (row == C::kHRow) return copy(params.previous.forward.h, 1, 0);
    return copy(backward.grad_x_from_later, backward.forward.streams, row - C::kLaterRows);
  }

  TokenCopies<kAlignment, (C::kLaterRows + C::kStreams) * kRowVectors> rows_;
  TokenCopies<kAlignment, kXFactor / 4> grads_;
  TokenCopies<sizeof(float), C::kPostWeights + 1> words_;
};

}  // namespace hyperfuse::mhc::sm80::fused
