// A projector warp keeps one slice of `fn` in registers, and multiplies every tile by it.
#pragma once

#include "mhc/formulas.hpp"
#include "mhc/sm90/block.cuh"

namespace hyperfuse::mhc::sm90 {

// A constant number of chunks leaves no branch between them, so their loads overlap.
template <int kChunks, class T>
HF_DEVICE void project_tiles(const Block<T>& block, int slice) {
  constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
  const Params<T>& params = block.params;
  const int g = gpu::lane_index() / 4;
  const int t = gpu::lane_index() % 4;
  const int column = slice % 2 * kChunks * kChunkColumns + t * kLaneColumns;

  ChunkWeights<T, kRowTiles> weights[kChunks];
  HF_UNROLL
  for (int rows = 0; rows < kRowTiles; ++rows) {
    const float* row = params.fn +
                       ((rows * kRowsPerTile + g) * kStreams + slice / 2) * params.width +
                       block.first_column + column;
    HF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int skip = chunk * kChunkColumns;
      weights[chunk].set(rows, load_lane_chunk<true>(row + skip, block.columns - column - skip));
    }
  }

  ptx::RingCursor<kStages> stage;
  HF_NO_UNROLL
  for (int tile = 0; block.has_tile(tile); ++tile, stage.advance()) {
    const T* x = &block.shared.x[stage.slot][g][slice / 2 * kMaxGroupColumns + column];
    float dots[kRowTiles][4] = {};
    float squares = 0;
    block.shared.ready[tile & 1].wait(tile >> 1);
    HF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const LaneChunk<T> values = gpu::load<kLaneColumns>(x + chunk * kChunkColumns);
      add_squares(squares, values);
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
    block.shared.projected[tile & 1].arrive_for_warp();
  }
}

// Sinkhorn is a long chain, so it waits for the end and then runs a thread a token.
template <class T>
HF_DEVICE void finish_owned_tokens(const Block<T>& block) {
  const int groups = block.params.slicing.groups;
  const int owned_places = ceil_div(kTokensPerTile - block.rank, groups);
  if (owned_places <= 0) return;
  for (int i = static_cast<int>(threadIdx.x);; i += kProjectorThreads) {
    const int token = block.token(i / owned_places, block.rank + i % owned_places * groups);
    if (!block.exists(token)) return;
    float sums[kSums];
    gpu::load_floats<4>(sums, block.params.sums + std::int64_t{token} * kSums);
    write_coefficients<kStreams>(block.params, token, sums);
  }
}

template <class T, int kChunks = kMaxSliceChunks>
HF_DEVICE void project(const Block<T>& block, int slice) {
  if constexpr (kChunks > 1) {
    if (block.params.slicing.slice_columns < kChunks * kChunkColumns) {
      return project<T, kChunks - 1>(block, slice);
    }
  }
  project_tiles<kChunks>(block, slice);
}

}  // namespace hyperfuse::mhc::sm90
