// A projector warp keeps one slice of `fn` in registers, and multiplies every tile by it. It also
// looks after one token of each tile: it sends its sums, and with `post` makes its copies.
#pragma once

#include "mhc/sm90/cluster_reduce.cuh"
#include "mhc/sm90/tma_copies.cuh"

namespace hyperfuse::mhc::sm90 {

// A constant number of chunks leaves no branch between them, so their loads overlap.
template <class C, int kChunks>
class Slice {
  using T = typename C::T;
  static constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;

 public:
  HF_DEVICE Slice(const Block<C>& block, int slice) : slice_(slice) {
    const Step& step = block.params.step;
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      const int row = rows * kRowsPerTile + g();
      const float* first =
          step.fn.as<float>() + block.offset(row * kStreams + slice / 2) + column();
      const int columns_left = row < step.rows() ? block.columns - column() : 0;
      HF_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int skip = chunk * kChunkColumns;
        weights_[chunk].set(rows, load_lane_chunk<true>(first + skip, columns_left - skip));
      }
    }
  }

  HF_DEVICE void project(const Stage<C>& stage, float (&sums)[kTokensPerTile][kSums]) const {
    const T* x = &stage.rows[g()][slice_ / 2 * kMaxGroupColumns + column()];
    float dots[kRowTiles][4] = {};
    float squares = 0;
    HF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const LaneChunk<T> values = gpu::load<kLaneColumns>(x + chunk * kChunkColumns);
      gpu::add_products(squares, values, values);
      weights_[chunk].multiply_into(dots, values);
      // fp16's parts take the registers that the next chunk would be loaded into.
      if constexpr (!std::is_same_v<T, gpu::bf16>) __syncwarp();
    }
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      sums[2 * t()][rows * kRowsPerTile + g()] = slice_dot(dots[rows], 0);
      sums[2 * t() + 1][rows * kRowsPerTile + g()] = slice_dot(dots[rows], 1);
    }
    sums[g()][kSquares + t()] = slice_squares(squares);
  }

 private:
  static HF_DEVICE int g() { return gpu::lane_index() / 4; }
  static HF_DEVICE int t() { return gpu::lane_index() % 4; }
  HF_DEVICE int column() const { return slice_ % 2 * kChunks * kChunkColumns + t() * kLaneColumns; }

  ChunkWeights<T, kRowTiles> weights_[kChunks];
  int slice_;
};

// `warp` is both the slice and the token's place in a tile.
template <int kChunks, class C>
HF_DEVICE void project_tiles(const Block<C>& block, int warp) {
  Shared<C>& shared = block.shared;
  const Slice<C, kChunks> slice(block, warp);
  HF_NO_UNROLL
  for (int tile = 0; block.has_tile(tile); ++tile) {
    const Stage<C>& stage = shared.stages[C::slot(tile)];
    (C::kPost ? shared.mixed : shared.loaded)[C::slot(tile)].wait(C::lap(tile));
    if constexpr (C::kPost) store_x_new(block, tile, warp, stage);
    slice.project(stage, shared.slice_sums[tile & 1][warp]);
    // See kExchangeSlots.
    if (tile >= 2) shared.gated[C::slot(tile - 2)][warp / 2].wait(C::lap(tile - 2));
    ptx::named_wait(kProjectorsMet, kProjectorThreads);
    send_sums(block, tile, warp);

    if constexpr (C::kPost) {
      if (tile > 0 && block.has_tile(tile - 1 + C::kStages)) {
        shared.collapsed[C::slot(tile - 1)][warp / 2].wait(C::lap(tile - 1));
        ptx::wait_store_sources<1>();
        load_token(block, tile - 1 + C::kStages, warp);
      }
    }
  }
  if constexpr (C::kPost) ptx::wait_store_sources();
  // The mixers have then stored the last sums.
  const int last =
      (ceil_div(block.params.tokens, kTokensPerTile) - 1 - block.cluster) / block.params.clusters;
  shared.gated[C::slot(last)][warp / 2].wait(C::lap(last));
}

// Sinkhorn is a long chain, so it waits for the end and then runs a thread a token.
template <class C>
HF_DEVICE void finish_owned_tokens(const Block<C>& block) {
  const int groups = block.params.slicing.groups;
  const int owned_places = ceil_div(kTokensPerTile - block.rank, groups);
  if (owned_places <= 0) return;
  for (int i = static_cast<int>(threadIdx.x);; i += kProjectorThreads) {
    const int token = block.token(i / owned_places, block.rank + i % owned_places * groups);
    if (!block.exists(token)) return;
    float sums[kSums];
    gpu::load_floats<4>(sums,
                        block.params.step.saved.template as<float>() + std::int64_t{token} * kSums);
    write_coefficients<kStreams, float>(block.params.step, token, sums);
  }
}

template <class C, int kChunks = kMaxSliceChunks>
HF_DEVICE void project(const Block<C>& block, int slice) {
  if constexpr (kChunks > 1) {
    if (block.params.slicing.slice_columns < kChunks * kChunkColumns) {
      return project<C, kChunks - 1>(block, slice);
    }
  }
  project_tiles<kChunks>(block, slice);
}

}  // namespace hyperfuse::mhc::sm90
