// TMA bulk copies of one token into and out of a stage. A whole warp calls each.
#pragma once

#include "mhc/pre/sm90/shared_storage.cuh"
#include "ptx/tma.cuh"

namespace hyperfuse::mhc::sm90 {

template <class C>
HF_DEVICE void load_token(const Block<C>& block, int tile, int token_in_tile) {
  using T = typename C::T;
  const Params& params = block.params;
  Stage<C>& stage = block.shared.stages[C::stage_index(tile)];
  ptx::Barrier& loaded = block.shared.loaded[C::stage_index(tile)];
  const int token = block.token(tile, token_in_tile);
  const int bytes = block.row_bytes();
  const auto load_coefficients = [&]<int kFloats>(float (&target)[kTokensPerTile][kFloats],
                                                  InputPtr source) {
    ptx::bulk_load(target[token_in_tile], source.as<float>() + std::int64_t{token} * kFloats,
                   sizeof(target[0]), loaded);
  };
  const int coefficient_bytes =
      (C::kPost ? params.previous.weight_rows() * sizeof(stage.post[0]) : 0) +
      (params.pre.given_gate ? sizeof(stage.gate[0]) : 0);
  if (ptx::elect_one()) {
    loaded.arrive_and_expect_tx(block.exists(token) ? C::kTokenRows * bytes + coefficient_bytes
                                                    : 0);
    if (block.exists(token)) {
      const T* x = (C::kPost ? params.previous.x : params.pre.x).template as<T>() +
                   block.offset(token * kStreams);
      HF_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        ptx::bulk_load(&stage.rows[token_in_tile][i * C::kColumns], x + i * params.width, bytes,
                       loaded);
      }
      if constexpr (C::kPost) {
        ptx::bulk_load(&stage.rows[token_in_tile][kStreams * C::kColumns],
                       params.previous.h.as<T>() + block.offset(token), bytes, loaded);
        load_coefficients(stage.post, params.previous.post);
        if (params.previous.comb) load_coefficients(stage.comb, params.previous.comb);
      }
      if (params.pre.given_gate) load_coefficients(stage.gate, params.pre.given_gate);
    }
  } else if constexpr (ptx::kWarpArrivals > 1) {
    loaded.arrive();  // The arrival also says that the warp has read the stage's last tile.
  }
  __syncwarp();
}

template <class C>
HF_DEVICE void store_x_new(const Block<C>& block, int tile, int token_in_tile,
                           const Stage<C>& stage) {
  const int token = block.token(tile, token_in_tile);
  if (ptx::elect_one()) {
    ptx::fence_async_proxy();
    if (block.exists(token)) {
      auto* x_new =
          block.params.previous.x_new.template as<typename C::T>() + block.offset(token * kStreams);
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        ptx::bulk_store(x_new + j * block.params.width, &stage.rows[token_in_tile][j * C::kColumns],
                        block.row_bytes());
      }
    }
    ptx::tma_store_commit();
  }
  __syncwarp();
}

// The last group may end inside a split. Its weights there are 0, but 0 times a stale NaN is NaN.
template <class C>
HF_DEVICE void clear_missing_columns(const Block<C>& block, Stage<C>& stage, int token_in_tile,
                                     int lane, int lanes) {
  const int end = 2 * block.params.split_k.split_columns;
  HF_NO_UNROLL
  for (int column = block.columns + lane * kLaneColumns; column < end;
       column += lanes * kLaneColumns) {
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j)
      reinterpret_cast<LaneChunk<typename C::T>&>(
          stage.rows[token_in_tile][j * C::kColumns + column]) = {};
  }
}

}  // namespace hyperfuse::mhc::sm90
