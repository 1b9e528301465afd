// A stage of the first pass of `pre`: 8 tokens by one half of a group, with any `post` applied.
#pragma once

#include "mhc/pre/gpu/out_norm.cuh"
#include "mhc/pre/gpu/projection.cuh"
#include "mhc/pre/sm80/pre.hpp"
#include "mhc/pre/sm80/token_copies.cuh"

namespace hyperfuse::mhc::sm80 {

struct ProjectionParams {
  PreParams pre;
  PostParams previous;  // Without a `post` its `h` is null, and its `x` is `pre`'s.
  SplitK split_k;
  int block_rows = 0, row_blocks = 0;
  Projected results = {};
};

// One token's columns in a stage.
struct TokenColumns {
  std::int64_t token, first_column;
  int columns;
};

// A warp loads one token and mixes it. N is the most streams, and with a `post` their number.
template <class T, int N, bool kAligned>
class alignas(kAlignment) ProjectionStage {
  static constexpr int kColumns = max_split_columns(sizeof(T), N);
  static constexpr int kFull = gpu::kFullVector<T>;
  static constexpr int kRun = smaller(N, 4);

 public:
  // Only if `kAligned`. Keep it in shared memory.
  struct Copies {
    TokenCopies<kAlignment, (N + 1) * kColumns / kFull> rows;
    TokenCopies<kRun * sizeof(float), (N + 1) * N / kRun> weights;

    // The whole block calls this, and must then synchronise.
    HF_DEVICE void plan(const PostParams& params, std::int64_t first_column, int columns) {
      rows.plan([&](int i) {
        const int row = i * kFull / kColumns;
        const int column = i * kFull % kColumns;
        if (column >= columns || (row < N && row >= params.streams)) return TokenCopy{};
        return row < N ? TokenCopy::of<T>(params.x, params.streams * params.width,
                                          row * params.width + first_column + column, i * kFull)
                       : TokenCopy::of<T>(params.h, params.width, first_column + column, i * kFull);
      });
      weights.plan([&](int i) { return post_weight_copy<N>(params, i * kRun); });
    }
  };

  // For a `post` without `comb`.
  HF_DEVICE void set_identity(int token_in_tile) {
    HF_NO_UNROLL
    for (int i = gpu::lane_index(); i < N * N; i += gpu::kWarpSize)
      weights_[token_in_tile][N + i] = i % (N + 1) == 0 ? 1 : 0;
  }

  HF_DEVICE void start_loading(const PostParams& params, const Copies& copies, TokenColumns at,
                               int token_in_tile, bool is_last_use) {
    T* rows = rows_[token_in_tile];
    if constexpr (kAligned) {
      const auto of_weights = copies.weights.read();
      const auto of_rows = copies.rows.read();
      is_last_use ? of_rows.start_last_use(rows, at.token) : of_rows.start(rows, at.token);
      of_weights.start(weights_[token_in_tile], at.token);
    } else {
      HF_NO_UNROLL
      for (int column = gpu::unhoisted_lane_index(); column < round_up(at.columns, kLaneColumns);
           column += gpu::kWarpSize) {
        const T* x =
            params.x.as<T>() + at.token * params.streams * params.width + at.first_column + column;
        HF_UNROLL
        for (int i = 0; i < N; ++i)
          rows[i * kColumns + column] =
              i < params.streams && column < at.columns ? x[i * params.width] : T{};
      }
    }
  }

  // Turns x into x_new, in place.
  HF_DEVICE void mix(const PostParams& params, TokenColumns at, int token_in_tile, bool stores) {
    constexpr int kCount = smaller(smaller(kFull, 16 / N), kColumns / gpu::kWarpSize);
    const float* weights = weights_[token_in_tile];
    T* target = params.x_new.as<T>() + at.token * N * params.width + at.first_column;
    HF_UNROLL
    for (int skip = 0; skip < kColumns; skip += gpu::kWarpSize * kCount) {
      const int column = skip + gpu::unhoisted_lane_index() * kCount;
      if (column >= at.columns) break;
      T* x = &rows_[token_in_tile][column];
      // In the order of `mixed`, with one row of weights in registers at a time.
      float x_new[N][kCount];
      HF_UNROLL
      for (int s = 0; s <= N; ++s) {
        const auto source = gpu::load<kCount>(x + (s == 0 ? N : s - 1) * kColumns);
        float row[N];
        gpu::load_floats<kRun>(row, weights + s * N);
        HF_UNROLL
        for (int i = 0; i < N * kCount; ++i) {
          float& sum = x_new[i / kCount][i % kCount];
          sum = s == 0 ? row[i / kCount] * source[i % kCount]
                       : fmaf(row[i / kCount], source[i % kCount], sum);
        }
      }
      HF_UNROLL
      for (int j = 0; j < N; ++j) {
        const auto rounded = gpu::Vector<T, kCount>::rounded(x_new[j]);
        *reinterpret_cast<gpu::Vector<T, kCount>*>(x + j * kColumns) = rounded;
        gpu::store_if(stores, target + j * params.width + column, rounded);
      }
    }
  }

  HF_DEVICE const T* row(int token_in_tile, int stream) const {
    return &rows_[token_in_tile][stream * kColumns];
  }

 private:
  T rows_[kTokensPerTile][(N + 1) * kColumns + kTokenPadding<T>];  // The streams, then h.
  float weights_[kTokensPerTile][(N + 1) * N];                     // `post`, then `comb`.
};

}  // namespace hyperfuse::mhc::sm80
