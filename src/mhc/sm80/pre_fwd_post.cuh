// `post` within the first pass of `pre`: a stage of 8 tokens by one group of columns.
#pragma once

#include "mhc/gpu/columns.cuh"
#include "mhc/gpu/projection.cuh"

namespace hyperfuse::mhc::sm80 {

// Two warps have a token at a time, and each thread 16 bytes of its every row.
template <class T, int N>
class alignas(kAlignment) PostStage {
  static constexpr int kColumns = max_group_columns(sizeof(T));
  static constexpr int kCount = gpu::kFullVector<T>;
  static constexpr int kTokenThreads = kColumns / kCount;
  // The padding avoids bank conflicts between the tokens that a warp multiplies together.
  static constexpr int kPadding = sizeof(T) == 2 ? kChunkColumns : kCount;

 public:
  // The block's tokens and columns.
  struct Tile {
    std::int64_t first_token, first_column;
    int columns;
  };

  static HF_DEVICE void prefetch(const PostParams& params, Tile tile) {
    for_vectors(params, tile, [&](int /*token_in_tile*/, std::int64_t token) {
      HF_UNROLL
      for (int s = 0; s <= N; ++s) ptx::prefetch_l2(source(params, tile, token, s));
      ptx::prefetch_l2(params.post.as<float>() + token * N);
      if (params.comb)
        ptx::prefetch_l2(params.comb.as<float>() + token * N * N + column() / kCount % (N * N));
    });
  }

  HF_DEVICE void start_loading(const PostParams& params, Tile tile) {
    const auto token_of_row = static_cast<int>(threadIdx.x / (N + 1));
    if (token_of_row < kTokensPerTile) {
      const std::int64_t token = tile.first_token + token_of_row;
      copy_weight_row<N>(weights_[token_of_row], params, token,
                         static_cast<int>(threadIdx.x % (N + 1)), token < params.tokens);
    }
    for_vectors(params, tile, [&](int token_in_tile, std::int64_t token) {
      HF_UNROLL
      for (int s = 0; s <= N; ++s)
        ptx::cp_async(kAlignment, &rows_[token_in_tile][s * kColumns + column()],
                      source(params, tile, token, s));
    });
    ptx::cp_async_commit();
  }

  // Turns x into x_new, in place.
  HF_DEVICE void mix(const PostParams& params, Tile tile, bool stores) {
    for_vectors(params, tile, [&](int token_in_tile, std::int64_t token) {
      T* x = &rows_[token_in_tile][column()];
      const PostWeights<N> weights(weights_[token_in_tile][0], weights_[token_in_tile][1]);
      const auto x_new = StreamVectors<N, T, kCount>(x, kColumns)
                             .mix(weights, gpu::load<kCount>(x + N * kColumns));
      T* target = params.x_new.as<T>() + token * N * params.width + tile.first_column + column();
      HF_UNROLL
      for (int j = 0; j < N; ++j) {
        *reinterpret_cast<gpu::Vector<T, kCount>*>(x + j * kColumns) = x_new.streams[j];
        gpu::store_if(stores, target + j * params.width, x_new.streams[j]);
      }
    });
  }

  HF_DEVICE const T* x_new(int token_in_tile, int stream) const {
    return &rows_[token_in_tile][stream * kColumns];
  }

 private:
  static HF_DEVICE int column() { return static_cast<int>(threadIdx.x % kTokenThreads) * kCount; }

  static HF_DEVICE void for_vectors(const PostParams& params, Tile tile, auto body) {
    HF_NO_UNROLL
    for (auto i = static_cast<int>(threadIdx.x / kTokenThreads); i < kTokensPerTile; i += N) {
      if (tile.first_token + i < params.tokens && column() < tile.columns)
        body(i, tile.first_token + i);
    }
  }

  static HF_DEVICE const T* source(const PostParams& params, Tile tile, std::int64_t token, int s) {
    const T* row = s < N ? params.x.as<T>() + (token * N + s) * params.width
                         : params.h.as<T>() + token * params.width;
    return row + tile.first_column + column();
  }

  T rows_[kTokensPerTile][(N + 1) * kColumns + kPadding];  // The streams, then h.
  float weights_[kTokensPerTile][N + 1][N];
};

}  // namespace hyperfuse::mhc::sm80
