// The all-reduce of a token's sums over the cluster, through distributed shared memory. Every block
// needs the gate's sums and the squares; only the token's owner block needs the rest.
#pragma once

#include "mhc/pre/formulas/forward.hpp"
#include "mhc/pre/sm90/shared_storage.cuh"

namespace hyperfuse::mhc::sm90 {

// The offset of group 0's partial sum in a reduce buffer. The other groups follow, a row apart.
//
// Each token has 16 rows for the gate's sums and the squares. The other 20 sums fill three planes,
// with 8 rows for each token that the block owns. In a cluster of over 8 blocks it owns at most
// one.
HF_DEVICE int reduce_offset(const Params& params, int token_in_tile, int entry) {
  if (entry < kStreams || entry >= kSquares) {
    return token_in_tile * kMaxCluster * kReduceRowFloats +
           (entry < kStreams ? entry : entry - kSquares + kStreams);
  }
  const unsigned other = entry - kStreams;
  const unsigned row = kGateRows + other / kReduceRowFloats * kOwnerRows +
                       (params.owned_before >> (4 * token_in_tile) & 15U) * 8;
  return static_cast<int>(row * kReduceRowFloats + other % kReduceRowFloats);
}

// Reduces the block's splits and stores the result to the cluster. One warp a token; lane l has sum
// l.
template <class C>
HF_DEVICE void all_reduce_store(const Block<C>& block, int tile, int token_in_tile) {
  SharedStorage<C>& shared = block.shared;
  const int lane = gpu::lane_index();
  const int groups = block.params.split_k.groups;
  const int owner = block.owner_of(token_in_tile);
  ptx::Barrier& arrived = shared.sums_arrived[tile & (kReduceStages - 1)][token_in_tile / 2];
  const int floats = owner == block.rank ? kSquares + 1 : kStreams + 1;
  if (ptx::elect_one())
    arrived.arrive_and_expect_tx(groups * floats * static_cast<int>(sizeof(float)));

  float halves[2] = {};
  HF_UNROLL
  for (int half = 0; half < 2; ++half) {
    gpu::accumulate<kStreams, 2 * kTokensPerTile * kSums>(
        halves[half], &shared.split_sums[tile & 1][half][token_in_tile][min(lane, kSquares)]);
  }
  const float sum = halves[0] + halves[1];
  const auto sum_of = [&](int entry) { return __shfl_sync(gpu::kAllLanes, sum, entry); };
  const float4 gate_dots = {sum_of(0), sum_of(1), sum_of(2), sum_of(3)};
  const float squares = sum_of(kSquares);
  float* reduce_buffer =
      shared.reduce.sums[tile & (kReduceStages - 1)] + block.rank * kReduceRowFloats;
  const auto target = [&](int entry) {
    return reduce_buffer + reduce_offset(block.params, token_in_tile, entry);
  };
  if (lane < groups) {
    ptx::store_remote(lane, target(0), gate_dots, arrived);
    ptx::store_remote(lane, target(kSquares), squares, arrived);
  }
  if (lane >= kStreams && lane < kSquares) ptx::store_remote(owner, target(lane), sum, arrived);
  __syncwarp();
}

// Reduces the groups, and writes the gate to the stage unless one was given. One half-warp a token;
// lane l has sums 2 l and 2 l + 1.
template <class C>
HF_DEVICE void all_reduce_load(const Block<C>& block, int tile, int elementwise_warp,
                               int token_in_tile) {
  constexpr int kLanes = gpu::kWarpSize / 2;
  constexpr int kHalf = kMaxCluster / 2;
  const PreParams& pre = block.params.pre;
  const int entry = min(gpu::lane_index() % kLanes * 2, kSums - 2);
  const float scale = pre.scale.as<float>()[0];
  const float2 base = pre.base.as<float2>()[entry % kStreams / 2];
  const int reduce_stage = tile & (kReduceStages - 1);
  const auto* parts = reinterpret_cast<const float2*>(
      block.shared.reduce.sums[reduce_stage] + reduce_offset(block.params, token_in_tile, entry));
  block.shared.sums_arrived[reduce_stage][elementwise_warp].wait(tile / kReduceStages);
  float2 sum{};
  gpu::accumulate<kHalf, kReduceRowFloats / 2>(sum, parts);
  if (block.params.split_k.groups > kHalf)
    gpu::accumulate<kHalf, kReduceRowFloats / 2>(sum, parts + kHalf * kReduceRowFloats / 2);

  const int token = block.token(tile, token_in_tile);
  if (block.owner_of(token_in_tile) == block.rank && block.exists(token)) {
    pre.saved.as<float2>()[std::int64_t{token} * (kSums / 2) + entry / 2] = sum;
  }
  const float squares = __shfl_sync(gpu::kAllLanes, sum.x, kSquares / 2, kLanes);
  const float factor = norm_factor(pre, squares, kStreams * block.params.width);
  const float2 gate = {gate_of(logit_of(sum.x, factor, scale, base.x), pre.eps),
                       gate_of(logit_of(sum.y, factor, scale, base.y), pre.eps)};
  if (entry < kStreams && !pre.given_gate)
    reinterpret_cast<float2&>(
        block.shared.stages[C::stage_index(tile)].gate[token_in_tile][entry]) = gate;
  block.shared.gated[C::stage_index(tile)][elementwise_warp].arrive_for_warp();
}

}  // namespace hyperfuse::mhc::sm90
