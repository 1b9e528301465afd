// The shared memory and parameters of the one-pass kernel. docs/kernels.md explains the schedule.
#pragma once

#include "gpu/sm90/pipeline.cuh"
#include "mhc/pre/gpu/projection.cuh"

namespace hyperfuse::mhc::sm90 {

inline constexpr int kStreams = 4;
inline constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
inline constexpr int kMmaWarps = 2 * kStreams;
inline constexpr int kElementwiseWarps = kTokensPerTile / 2;
inline constexpr int kMmaThreads = kMmaWarps * gpu::kWarpSize;
inline constexpr int kElementwiseThreads = kElementwiseWarps * gpu::kWarpSize;
inline constexpr int kThreads = kMmaThreads + kElementwiseThreads;
static_assert(kMmaWarps == kTokensPerTile, "each MMA warp also looks after one token");

// Named barriers.
inline constexpr int kMmaBarrier = 1;
inline constexpr int kElementwiseBarrier = 2;

// A token's sums: 4 dot products for the gate, 20 for `post` and `comb`, and the squares.
inline constexpr int kSums = sums_stride(kStreams);
inline constexpr int kSquares = mix_count(kStreams);

// A block stores tile i only after it has reduced tile i - 2. Every other block has then stored
// that tile, and so has reduced tile i - 4. Four stages are therefore enough.
inline constexpr int kReduceStages = 4;
// See cluster_reduce.cuh. The extra rows avoid bank conflicts between a token's four runs of sums.
inline constexpr int kReduceRowFloats = 8;
inline constexpr int kGateRows = kTokensPerTile * kMaxCluster + 1;
inline constexpr int kOwnerRows = 32 + 1;
inline constexpr int kReduceRows = kGateRows + 3 * kOwnerRows;

// With `kFusesPost` the kernel begins with `post`. That keeps the elementwise warps busy, so the
// MMA warps issue the loads instead. `kSavesDots` is for DotsWithY.
template <class Element, bool kFusesPost, bool kSavesDots = false>
struct Config : gpu::sm90::Stages<kFusesPost ? 4 : 5> {
  using T = Element;
  static constexpr bool kPost = kFusesPost;
  static constexpr bool kSavesYDots = kSavesDots;
  static constexpr int kColumns = 2 * max_split_columns(sizeof(T), kStreams);  // At most.
  static constexpr int kTokenRows = kStreams + (kPost ? 1 : 0);                // The last is h.
  // 192 of an MMA warp's are weights, or 96 in fp32.
  static constexpr int kMmaRegisters = sizeof(T) == 2 ? 224 : 192;
  static constexpr int kElementwiseRegisters =
      gpu::sm90::kRegistersOfWarpgroups - 2 * kMmaRegisters;
};

// One tile's inputs. `post` overwrites x with x_new.
template <class C>
struct alignas(kAlignment) Stage {
  typename C::T rows[kTokensPerTile][C::kTokenRows * C::kColumns + kTokenPadding<typename C::T>];
  float post[kTokensPerTile][kStreams];
  float comb[kTokensPerTile][kStreams * kStreams];
  float gate[kTokensPerTile][kStreams];
};

// Members with a first axis of 2 are double-buffered by the tile's parity.
template <class C>
struct SharedStorage {
  Stage<C> stages[C::kStages];
  typename C::T y[kTokensPerTile][C::kColumns];  // Before the output norm.
  float norm_weights[C::kColumns];
  RowScales<typename C::T, kRowTiles> row_scales[kMmaWarps];
  float split_sums[2][kMmaWarps][kTokensPerTile][kSums];
  // Written by the cluster's blocks; zero for absent groups.
  struct ReduceBuffers {
    float sums[kReduceStages][kReduceRows * kReduceRowFloats];
    float y_squares[2][kTokensPerTile][kMaxCluster];
    float y_dots[2][kTokensPerTile][kStreams][kMaxCluster];  // In a token's owner.
  } reduce;
  // Each stage passes these barriers in order.
  ptx::Barrier loaded[C::kStages];
  ptx::Barrier mixed[C::kStages];
  ptx::Barrier gated[C::kStages][kElementwiseWarps];
  ptx::Barrier collapsed[C::kStages][kElementwiseWarps];
  ptx::Barrier sums_arrived[kReduceStages][kElementwiseWarps];
  ptx::Barrier y_squares_arrived[2][kElementwiseWarps];
};

struct Params {
  PreParams pre;  // Its `saved` is never null.
  PostParams previous;
  SplitK split_k;
  int tokens, width, clusters;
  // token_in_tile % groups and token_in_tile / groups, packed in 4 bits a token.
  unsigned owners, owned_before;
};

// This block's part of the work: one group of columns of its cluster's tiles, numbered from 0.
template <class C>
struct Block {
  const Params& params;
  SharedStorage<C>& shared;
  int rank, cluster;
  int first_column, columns;

  HF_DEVICE Block(const Params& params, SharedStorage<C>& shared)
      : params(params),
        shared(shared),
        rank(ptx::rank_in_cluster()),
        cluster(ptx::cluster_index()),
        first_column(static_cast<int>(params.split_k.first_column(rank))),
        columns(min(params.width - first_column, 2 * params.split_k.split_columns)) {}

  HF_DEVICE int row_bytes() const { return columns * static_cast<int>(sizeof(typename C::T)); }

  // The element offset of this block's columns in row `row` of a [rows, d] array.
  HF_DEVICE std::int64_t offset(int row) const {
    return std::int64_t{row} * params.width + first_column;
  }

  HF_DEVICE int token(int tile, int token_in_tile) const {
    return (tile * params.clusters + cluster) * kTokensPerTile + token_in_tile;
  }

  HF_DEVICE bool exists(int token) const { return token < params.tokens; }

  HF_DEVICE bool has_tile(int tile) const { return exists(token(tile, 0)); }

  HF_DEVICE int last_tile() const {
    return (ceil_div(params.tokens, kTokensPerTile) - 1 - cluster) / params.clusters;
  }

  // The rank of the block that computes this token's `post` and `comb`.
  HF_DEVICE int owner_of(int token_in_tile) const {
    return static_cast<int>(params.owners >> (4 * token_in_tile) & 15U);
  }
};

}  // namespace hyperfuse::mhc::sm90
