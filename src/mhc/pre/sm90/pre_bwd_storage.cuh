// The shared memory and parameters of pre_bwd.cu.
#pragma once

#include <cuda.h>

#include "gpu/sm90/pipeline.cuh"
#include "gpu/tensor_map.hpp"
#include "mhc/pre/formulas/backward.hpp"
#include "mhc/pre/gpu/out_norm.cuh"
#include "mhc/pre/params.hpp"
#include "mhc/pre/sm90/pre_bwd_gemms.cuh"

namespace hyperfuse::mhc::sm90::backward {

inline constexpr int kConsumerWarps = kBackwardColumns / kChunkColumns;
inline constexpr int kPanelColumns = 64;  // Of a TMA box.
inline constexpr int kPanels = kBackwardColumns / kPanelColumns;
inline constexpr int kPanelUnits = kPanelColumns / kLaneColumns;  // Of 16 bytes.
// A third warpgroup has the two producers and the two warps that find grad_gate.
inline constexpr int kThreads = (kConsumerWarps + 4) * gpu::kWarpSize;

// The rows of a token, after those of x. The last exists only with `post`.
inline constexpr int kGradYRow = kStreams;
inline constexpr int kHRow = kGradYRow + 1;

// The gradient of x_new from its later uses plays no part in grad_gate, so it needs fewer stages.
inline constexpr int kLaterStages = 2;

// Swizzled by TMA.
template <class T, int kRows>
struct alignas(1024) Panel {
  T rows[kRows][kTokensPerTile][kPanelColumns];

  HF_DEVICE T* unit(int row, int token_in_tile, int number) {
    return &rows[row][token_in_tile][(number ^ token_in_tile) * kLaneColumns];
  }

  // For ldmatrix and stmatrix, in which each 8 lanes name one unit of every token.
  HF_DEVICE std::uint32_t matrix_address(int row, int number) {
    return ptx::shared_address(unit(row, gpu::lane_index() % kTokensPerTile, number));
  }

  // Advances an address by rows and units. The unit's number and `units` share no bit. In this
  // form, ptxas does not keep a register for each unit.
  static HF_DEVICE std::uint32_t moved(std::uint32_t address, int row_count, int units) {
    return (address ^ units * kAlignment) + row_count * sizeof(rows[0]);
  }
};

template <class Element, bool kFusesPost, bool kHasNorm>
struct Config : gpu::sm90::Stages<kFusesPost ? 4 : 5> {
  using T = Element;
  static constexpr bool kPost = kFusesPost;
  static constexpr bool kNorm = kHasNorm;
  static constexpr int kRows = kHRow + (kPost ? 1 : 0);
  // A consumer overwrites its columns of x and h with their gradients, and of the first two later
  // rows with its sums for the gradients of `comb` and of `post`.
  using Inputs = Panel<T, kRows>;
  using Later = Panel<T, kStreams>;
};

// The output norm's weights that lane 4 g + t has in two neighbouring units: columns 2 t and 2 t +
// 1 of each. Beside bf16 they are in two parts, so that the publisher can multiply them in pairs.
template <class T>
struct alignas(kAlignment) NormWeights {
  static constexpr bool kIsSplit = std::is_same_v<T, gpu::bf16>;

  std::conditional_t<kIsSplit, gpu::SplitPair, float2> of_unit[2];

  static HF_DEVICE NormWeights load(const PreParams& pre, int first_column, int t) {
    NormWeights weights;
    HF_UNROLL
    for (int unit = 0; unit < 2; ++unit) {
      const int column = first_column + unit * kLaneColumns + 2 * t;
      float pair[2] = {};
      if (column < pre.width) load_norm_weights<T>(pre, column, pair);
      if constexpr (kIsSplit) {
        weights.of_unit[unit] = gpu::split(pair[0], pair[1]);
      } else {
        weights.of_unit[unit] = {pair[0], pair[1]};
      }
    }
    return weights;
  }

  HF_DEVICE float2 pair(int unit) const {
    if constexpr (kIsSplit) {
      const auto [high, low] = of_unit[unit];
      return {gpu::unpack<T>(high, 0) + gpu::unpack<T>(low, 0),
              gpu::unpack<T>(high, 1) + gpu::unpack<T>(low, 1)};
    } else {
      return of_unit[unit];
    }
  }

  // A word times a unit's pair, in two parts. In fp16 the norm's factor keeps that within range,
  // and in bf16 it is left for later.
  HF_DEVICE gpu::SplitPair times(int unit, std::uint32_t word, float factor) const {
    if constexpr (kIsSplit) {
      const auto as_pair = [](std::uint32_t bits) {
        return reinterpret_cast<__nv_bfloat162&>(bits);
      };
      const __nv_bfloat162 values = as_pair(word);
      const __nv_bfloat162 weights = as_pair(of_unit[unit].high);
      const __nv_bfloat162 high = __hmul2_rn(values, weights);
      const __nv_bfloat162 low =
          __hfma2(values, as_pair(of_unit[unit].low), __hfma2(values, weights, __hneg2(high)));
      return {reinterpret_cast<const std::uint32_t&>(high),
              reinterpret_cast<const std::uint32_t&>(low)};
    } else {
      return gpu::split<T>(gpu::unpack<T>(word, 0) * factor * of_unit[unit].x,
                           gpu::unpack<T>(word, 1) * factor * of_unit[unit].y);
    }
  }
};

// The collector arranges them once for all the consumers. With the output norm, `gate` includes its
// 1 / RMS, and so makes the normalised y. If g is the gradient of the norm's result, the consumers
// take weight g - pull y for grad_y.
struct TileCoefficients {
  struct alignas(kAlignment) Last {
    gpu::SplitPair dots;
    float x_factor, pull;
  };
  uint4 first_dots[gpu::kWarpSize];  // A lane's, in the first two tiles of rows.
  Last last[gpu::kWarpSize];
  float gate[kTokensPerTile][kStreams];
  float post[kTokensPerTile][kStreams];
  float4 comb[kTokensPerTile][kStreams];
};

template <class C>
struct SharedStorage {
  typename C::Inputs inputs[C::kStages][kPanels];
  typename C::Later later[C::kPost ? kLaterStages : 1][kPanels];
  ChunkOfFn fn[kConsumerWarps];
  TileCoefficients coefficients;
  NormWeights<typename C::T> norm_weights[kPanels * kPanelUnits / 2][4];
  // A tile passes these barriers in order. `taken` frees `coefficients` for the next.
  ptx::Barrier loaded[C::kStages], published[C::kStages], later_loaded[kLaterStages];
  ptx::Barrier gated, taken, consumed[C::kStages];
};

struct Params : StreamGradientParams {
  CUtensorMap tma_x, tma_grad_y, tma_h, tma_later, tma_grad_x, tma_grad_h;
  int token_count;
  float inverse_width;
  float* norm_parts;  // [token splits, d], of the gradient of the norm's weight.
};

// This block's part of the work. Its tiles of tokens are numbered from 0.
template <class C>
struct Block {
  const Params& params;
  SharedStorage<C>& shared;
  int column_tile, token_split;

  HF_DEVICE Block(const Params& params, SharedStorage<C>& shared)
      : params(params),
        shared(shared),
        column_tile(static_cast<int>(blockIdx.x % params.column_tiles)),
        token_split(static_cast<int>(blockIdx.x / params.column_tiles)) {}

  HF_DEVICE int first_token(int tile) const {
    return (tile * params.token_splits + token_split) * kTokensPerTile;
  }

  // Calls body(a panel's number, its TMA coordinates).
  HF_DEVICE void for_panels(int tile, auto body, int first_stream = 0) const {
    const int first = first_token(tile);
    HF_NO_UNROLL
    for (int number = 0; number < kPanels; ++number) {
      const int column = column_tile * kBackwardColumns + number * kPanelColumns;
      body(number,
           gpu::jagged_tile(kTokensPerTile, first, params.token_count - first, first_stream, column)
               .axes);
    }
  }

  // Calls body(address) for the tile's coefficients, four lanes a token.
  HF_DEVICE void for_coefficients(int tile, auto body) const {
    const std::int64_t quarter = 4 * std::int64_t{first_token(tile)} + gpu::unhoisted_lane_index();
    if (quarter / 4 >= params.token_count) return;
    const auto of = [&](const void* array, int token_bytes) {
      if (array != nullptr)
        body(static_cast<const std::byte*>(array) + quarter * (token_bytes / 4));
    };
    of(params.tokens.coefficient_grads.address, sizeof(CoefficientGrads<kStreams, float>));
    of(params.tokens.gate_slopes, kStreams * sizeof(GateSlopes));
    if constexpr (C::kNorm) of(params.tokens.out_norm, kStreams * sizeof(OutNormTerms));
    of(params.previous.forward.post.address, sizeof(TileCoefficients::post[0]));
    of(params.previous.forward.comb.address, sizeof(TileCoefficients::comb[0]));
  }

  // Zeros for a missing token.
  HF_DEVICE OutNormTerms out_norm(int token, int stream) const {
    return token < params.token_count
               ? params.tokens.out_norm[std::int64_t{token} * kStreams + stream]
               : OutNormTerms{};
  }

  // Where the blocks publish their parts of the token's grad_gate.
  HF_DEVICE uint4* gate_parts(int token) const {
    return reinterpret_cast<uint4*>(params.tokens.gate_parts) +
           std::int64_t{token} * params.column_tiles;
  }

  HF_DEVICE bool has_tile(int tile) const { return first_token(tile) < params.token_count; }
};

}  // namespace hyperfuse::mhc::sm90::backward
