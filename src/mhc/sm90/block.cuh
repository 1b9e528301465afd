// What the warps of one block of the one-pass step share. docs/kernels.md explains the schedule.
#pragma once

#include "mhc/projection.cuh"
#include "ptx/barrier.cuh"

namespace hyperfuse::mhc::sm90 {

inline constexpr int kStreams = 4;
inline constexpr int kMaxCluster = 16;
inline constexpr int kStages = 5;
inline constexpr int kProjectors = 2 * kStreams;
inline constexpr int kMovers = kTokensPerTile / 2;
inline constexpr int kProjectorThreads = kProjectors * gpu::kWarpSize;
inline constexpr int kThreads = (kProjectors + kMovers) * gpu::kWarpSize;
inline constexpr int kSumsWritten = 1;  // A named barrier.

// A token's sums: 4 dot products for the gate, 20 for `post` and `comb`, and the squares.
inline constexpr int kSums = sums_stride(kStreams);
inline constexpr int kSquares = mix_count(kStreams);

template <class T>
struct Shared {
  // The padding puts neighbouring tokens, which a projector reads together, in different banks.
  T x[kStages][kTokensPerTile][kStreams * kMaxGroupColumns + kChunkColumns];
  // These and the last three barriers alternate between even and odd tiles.
  float slice_sums[2][kProjectors][kTokensPerTile][kSums];
  float group_sums[2][kMaxCluster][kTokensPerTile][kSums];  // Zero for absent groups.
  ptx::Barrier loaded[kStages][kMovers];
  ptx::Barrier ready[2];
  ptx::Barrier projected[2];
  ptx::Barrier exchanged[2][kMovers];
};

template <class T>
struct Params : GpuStep<T> {
  Slicing slicing;
  int clusters;
  float* sums;  // [tokens, kSums]
};

// This block's part of the work: one group of columns of its cluster's tiles, numbered from 0.
template <class T>
struct Block {
  const Params<T>& params;
  Shared<T>& shared;
  int rank, cluster;
  int first_column, columns;

  HF_DEVICE Block(const Params<T>& params, Shared<T>& shared)
      : params(params),
        shared(shared),
        rank(ptx::rank_in_cluster()),
        cluster(ptx::cluster_index()),

        first_column(static_cast<int>(params.slicing.first_column(rank))),
        columns(
            min(static_cast<int>(params.width) - first_column, 2 * params.slicing.slice_columns)) {}

  HF_DEVICE int token(int tile, int place) const {
    return (tile * params.clusters + cluster) * kTokensPerTile + place;
  }

  HF_DEVICE bool exists(int token) const { return token < static_cast<int>(params.tokens); }

  HF_DEVICE bool has_tile(int tile) const { return exists(token(tile, 0)); }

  // The block that finishes `post` and `comb` for a place in a tile.
  HF_DEVICE int owner_of(int place) const { return place % params.slicing.groups; }
};

}  // namespace hyperfuse::mhc::sm90
