// An MMA warp keeps one split of `fn` in registers, and multiplies every tile by it. It also starts
// the all-reduce for one token of each tile, and with `post` issues that token's TMA copies.
#pragma once

#include "mhc/pre/sm90/cluster_reduce.cuh"
#include "mhc/pre/sm90/tma_copies.cuh"

namespace hyperfuse::mhc::sm90 {

// With a compile-time chunk count there is no branch between chunks, so their loads overlap.
template <class C, int kChunks>
class WarpWeights {
  using T = typename C::T;

 public:
  HF_DEVICE WarpWeights(const Block<C>& block, int split)
      : split_(split),
        scales_(block.shared.row_scales[split]),
        weights_(block.shared.row_scales[split], [&](int rows, int chunk) {
          const PreParams& pre = block.params.pre;
          const int row = rows * kRowsPerTile + g();
          const float* first =
              pre.fn.as<float>() + block.offset(row * kStreams + split / 2) + column();
          const int columns_left = row < pre.rows() ? block.columns - column() : 0;
          return gpu::load_run<true>(first + chunk * kChunkColumns,
                                     columns_left - chunk * kChunkColumns);
        }) {}

  HF_DEVICE void project(const Stage<C>& stage, float (&sums)[kTokensPerTile][kSums]) const {
    const T* x = &stage.rows[g()][split_ / 2 * C::kColumns + column()];
    float dots[kRowTiles][4] = {};
    float squares = 0;
    HF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const LaneChunk<T> values = gpu::load<kLaneColumns>(x + chunk * kChunkColumns);
      gpu::add_products(squares, values, values);
      weights_.multiply_into(dots, chunk, values);
    }
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      sums[2 * t()][rows * kRowsPerTile + g()] = split_dot(dots[rows], 0) * scales_.inverse(rows);
      sums[2 * t() + 1][rows * kRowsPerTile + g()] =
          split_dot(dots[rows], 1) * scales_.inverse(rows);
    }
    store_squares(sums[g()][kSquares], squares);
  }

 private:
  static HF_DEVICE int g() { return gpu::lane_index() / 4; }
  static HF_DEVICE int t() { return gpu::lane_index() % 4; }
  HF_DEVICE int column() const { return split_ % 2 * kChunks * kChunkColumns + t() * kLaneColumns; }

  int split_;
  const RowScales<T, kRowTiles>& scales_;
  SplitWeights<T, kRowTiles, kChunks> weights_;
};

// `warp` is both the index of its split and that of its token in a tile.
template <int kChunks, class C>
HF_DEVICE void project_tiles(const Block<C>& block, int warp) {
  SharedStorage<C>& shared = block.shared;
  const WarpWeights<C, kChunks> weights(block, warp);
  HF_NO_UNROLL
  for (int tile = 0; block.has_tile(tile); ++tile) {
    const Stage<C>& stage = shared.stages[C::stage_index(tile)];
    (C::kPost ? shared.mixed : shared.loaded)[C::stage_index(tile)].wait(C::phase(tile));
    if constexpr (C::kPost) store_x_new(block, tile, warp, stage);
    weights.project(stage, shared.split_sums[tile & 1][warp]);
    // See kReduceStages.
    if (tile >= 2) shared.gated[C::stage_index(tile - 2)][warp / 2].wait(C::phase(tile - 2));
    ptx::named_barrier_sync(kMmaBarrier, kMmaThreads);
    all_reduce_store(block, tile, warp);

    if constexpr (C::kPost) {
      if (tile > 0 && block.has_tile(tile - 1 + C::kStages)) {
        shared.collapsed[C::stage_index(tile - 1)][warp / 2].wait(C::phase(tile - 1));
        ptx::tma_store_wait<1>();
        load_token(block, tile - 1 + C::kStages, warp);
      }
    }
  }
  if constexpr (C::kPost) ptx::tma_store_wait();
  // Wait until the elementwise warps have stored the last tile's sums.
  const int last = block.last_tile();
  shared.gated[C::stage_index(last)][warp / 2].wait(C::phase(last));
}

// Sinkhorn is a long dependent chain, so it runs after the mainloop, one thread a token.
template <class C>
HF_DEVICE void finish_owned_tokens(const Block<C>& block) {
  const int groups = block.params.split_k.groups;
  const int owned_tokens = ceil_div(kTokensPerTile - block.rank, groups);
  if (owned_tokens <= 0) return;
  for (int i = static_cast<int>(threadIdx.x);; i += kMmaThreads) {
    const int token = block.token(i / owned_tokens, block.rank + i % owned_tokens * groups);
    if (!block.exists(token)) return;
    float sums[kSums];
    gpu::load_floats<4>(sums,
                        block.params.pre.saved.template as<float>() + std::int64_t{token} * kSums);
    write_coefficients<kStreams, float>(block.params.pre, token, sums);
  }
}

template <class C, int kChunks = C::kColumns / 2 / kChunkColumns>
HF_DEVICE void project(const Block<C>& block, int split) {
  if constexpr (kChunks > 1) {
    if (block.params.split_k.split_columns < kChunks * kChunkColumns) {
      return project<C, kChunks - 1>(block, split);
    }
  }
  project_tiles<kChunks>(block, split);
}

}  // namespace hyperfuse::mhc::sm90
