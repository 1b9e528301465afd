// What the warps of one block of the one-pass step share. docs/kernels.md explains the schedule.
#pragma once

#include "mhc/gpu/projection.cuh"
#include "ptx/barrier.cuh"

namespace hyperfuse::mhc::sm90 {

inline constexpr int kStreams = 4;
inline constexpr int kMaxCluster = 16;
inline constexpr int kProjectors = 2 * kStreams;
inline constexpr int kMixers = kTokensPerTile / 2;
inline constexpr int kProjectorThreads = kProjectors * gpu::kWarpSize;
inline constexpr int kMixerThreads = kMixers * gpu::kWarpSize;
inline constexpr int kThreads = kProjectorThreads + kMixerThreads;
static_assert(kProjectors == kTokensPerTile, "each projector also looks after one token");

// Named barriers.
inline constexpr int kProjectorsMet = 1;
inline constexpr int kMixersMet = 2;

// A token's sums: 4 dot products for the gate, 20 for `post` and `comb`, and the squares.
inline constexpr int kSums = sums_stride(kStreams);
inline constexpr int kSquares = mix_count(kStreams);

// A block sends tile i only after it has read tile i - 2. Every other block has then sent that one,
// and so has read tile i - 4.
inline constexpr int kExchangeSlots = 4;
// See exchange.cuh. The extra rows put a token's four runs of sums in different banks.
inline constexpr int kInboxRowFloats = 8;
inline constexpr int kGateRows = kTokensPerTile * kMaxCluster + 1;
inline constexpr int kOwnerRows = 32 + 1;
inline constexpr int kInboxRows = kGateRows + 3 * kOwnerRows;

// With `kMixes`, the step begins with `post`. That keeps the mixers busy, so the projectors then
// take over the refilling of the stages.
template <class Element, bool kMixes>
struct Config {
  using T = Element;
  static constexpr bool kPost = kMixes;
  static constexpr int kStages = kPost ? 4 : 5;
  static constexpr int kTokenRows = kStreams + (kPost ? 1 : 0);  // The last is h.

  // A tile's stage, and how many tiles have been there before it.
  static HF_DEVICE int slot(unsigned tile) { return static_cast<int>(tile % kStages); }
  static HF_DEVICE int lap(unsigned tile) { return static_cast<int>(tile / kStages); }
};

// One tile's inputs. x_new takes the place of x.
template <class C>
struct alignas(kAlignment) Stage {
  // The padding puts neighbouring tokens, which a projector reads together, in different banks.
  typename C::T rows[kTokensPerTile][C::kTokenRows * kMaxGroupColumns + kChunkColumns];
  float post[kTokensPerTile][kStreams];
  float comb[kTokensPerTile][kStreams * kStreams];
  float gate[kTokensPerTile][kStreams];
};

// Members with a first axis of 2 alternate between even and odd tiles.
template <class C>
struct Shared {
  Stage<C> stages[C::kStages];
  typename C::T y[kTokensPerTile][kMaxGroupColumns];  // Waiting for its norm.
  float norm_weights[kMaxGroupColumns];
  float slice_sums[2][kProjectors][kTokensPerTile][kSums];
  // What the cluster's blocks sent; zero for absent groups.
  struct Received {
    float sums[kExchangeSlots][kInboxRows * kInboxRowFloats];
    float y_squares[2][kTokensPerTile][kMaxCluster];
  } received;
  // A stage passes these in turn.
  ptx::Barrier loaded[C::kStages];
  ptx::Barrier mixed[C::kStages];
  ptx::Barrier gated[C::kStages][kMixers];
  ptx::Barrier collapsed[C::kStages][kMixers];
  ptx::Barrier sums_arrived[kExchangeSlots][kMixers];
  ptx::Barrier y_squares_arrived[2][kMixers];
};

struct Params {
  Step step;  // Its `saved` is always there.
  Mix previous;
  Slicing slicing;
  int tokens, width, clusters;
  // place % groups and place / groups, in 4 bits a place.
  unsigned owners, owned_before;
};

// This block's part of the work: one group of columns of its cluster's tiles, numbered from 0.
template <class C>
struct Block {
  const Params& params;
  Shared<C>& shared;
  int rank, cluster;
  int first_column, columns;

  HF_DEVICE Block(const Params& params, Shared<C>& shared)
      : params(params),
        shared(shared),
        rank(ptx::rank_in_cluster()),
        cluster(ptx::cluster_index()),
        first_column(static_cast<int>(params.slicing.first_column(rank))),
        columns(min(params.width - first_column, 2 * params.slicing.slice_columns)) {}

  HF_DEVICE int row_bytes() const { return columns * static_cast<int>(sizeof(typename C::T)); }

  // Of this group in a row of d elements.
  HF_DEVICE std::int64_t offset(int row) const {
    return std::int64_t{row} * params.width + first_column;
  }

  HF_DEVICE int token(int tile, int place) const {
    return (tile * params.clusters + cluster) * kTokensPerTile + place;
  }

  HF_DEVICE bool exists(int token) const { return token < params.tokens; }

  HF_DEVICE bool has_tile(int tile) const { return exists(token(tile, 0)); }

  // The block that finishes `post` and `comb` for a place in a tile.
  HF_DEVICE int owner_of(int place) const {
    return static_cast<int>(params.owners >> (4 * place) & 15U);
  }
};

}  // namespace hyperfuse::mhc::sm90
