// A projector warp keeps one slice of `fn` in registers, and multiplies every tile by it.
#pragma once

#include "mhc/formulas.hpp"
#include "mhc/sm90/block.cuh"
#include "ptx/tma.cuh"

namespace hyperfuse::mhc::sm90 {

// Projectors have time to spare, and unlike the movers no pending stores for the fence to wait on.
template <class C>
HF_DEVICE void store_x_new(const Block<C>& block, int tile, int stage, int place) {
  const int token = block.token(tile, place);
  if (ptx::elect_one()) {
    ptx::fence_async_proxy();
    if (block.exists(token)) {
      auto* x_new = block.params.previous.x_new.template as<typename C::T>() + block.offset(token * kStreams);
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        ptx::store_bytes(x_new + j * block.params.width, &block.shared.stages[stage].rows[place][j * kMaxGroupColumns], block.row_bytes());
      }
    }
    ptx::commit_stores();
  }
  __syncwarp();
}

// A constant number of chunks leaves no branch between them, so their loads overlap.
template <int kChunks, class C>
HF_DEVICE void project_tiles(const Block<C>& block, int slice) {
  constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
  using T = typename C::T;
  const Params& params = block.params;
  const int g = gpu::lane_index() / 4;
  const int t = gpu::lane_index() % 4;
  const int column = slice % 2 * kChunks * kChunkColumns + t * kLaneColumns;

  ChunkWeights<T, kRowTiles> weights[kChunks];
  HF_UNROLL
  for (int rows = 0; rows < kRowTiles; ++rows) {
    const float* row = params.step.fn.as<float>() +
                       ((rows * kRowsPerTile + g) * kStreams + slice / 2) * params.width +
                       block.first_column + column;
    const int columns_left = rows * kRowsPerTile + g < params.step.rows() ? block.columns - column : 0;
HF_UNROLL
for (int chunk = 0; chunk < kChunks; ++chunk) {
const int skip = chunk * kChunkColumns;
      weights[chunk].set(rows, load_lane_chunk<true>(row + skip, columns_left - skip));
    }
  }

  ptx::RingCursor<C::kStages> stage;
  HF_NO_UNROLL
  for (int tile = 0; block.has_tile(tile); ++tile, stage.advance()) {
    const T* x = &block.shared.stages[stage.slot].rows[g][slice / 2 * kMaxGroupColumns + column];
    float dots[kRowTiles][4] = {};
    float squares = 0;
    block.shared.ready[tile & 1].wait(tile >> 1);
if constexpr (C::kPost) store_x_new(block, tile, stage.slot, slice);
    HF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const LaneChunk<T> values = gpu::load<kLaneColumns>(x + chunk * kChunkColumns);
      gpu::add_products(squares, values, values);
      weights[chunk].multiply_into(dots, values);
      // fp16's parts take the registers that the next chunk would be loaded into.
      if constexpr (!std::is_same_v<T, gpu::bf16>) __syncwarp();
    }

    auto& sums = block.shared.slice_sums[tile & 1][slice];
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      sums[2 * t][rows * kRowsPerTile + g] = slice_dot(dots[rows], 0);
      sums[2 * t + 1][rows * kRowsPerTile + g] = slice_dot(dots[rows], 1);
    }
    sums[g][kSquares + t] = slice_squares(squares);
    // The movers refill the previous tile's stage once this one is projected.
    if constexpr (C::kPost) ptx::wait_store_sources<1>();
    block.shared.projected[tile & 1].arrive_for_warp();
  }
  if constexpr (C::kPost) ptx::wait_store_sources();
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
    gpu::load_floats<4>(sums, block.params.step.saved.template as<float>() + std::int64_t{token} * kSums);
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
