// How a token's sums cross the cluster. Every block needs the gate's sums and the squares; only the
// token's owner needs the rest.
#pragma once

#include "mhc/formulas/forward.hpp"
#include "mhc/sm90/shared_storage.cuh"

namespace hyperfuse::mhc::sm90 {

// Where group 0's part of a sum is in an inbox. The other groups' follow, a row apart.
//
// Each place has 16 rows for the gate's sums and the squares. The other 20 sums fill three planes
// with 8 rows for each place that the block owns; a cluster of over 8 blocks owns one at most.
HF_DEVICE int inbox_offset(const Params& params, int place, int entry) {
  if (entry < kStreams || entry >= kSquares) {
    return place * kMaxCluster * kInboxRowFloats +
           (entry < kStreams ? entry : entry - kSquares + kStreams);
  }
  const unsigned other = entry - kStreams;
  const unsigned row = kGateRows + other / kInboxRowFloats * kOwnerRows +
                       (params.owned_before >> (4 * place) & 15U) * 8;
  return static_cast<int>(row * kInboxRowFloats + other % kInboxRowFloats);
}

template <int kCount, int kStride, class Value>
HF_DEVICE void add_parts(Value& sum, const Value* first) {
  using gpu::operator+=;
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) sum += first[i * kStride];
}

// A warp has a token, and its lane l the sum l.
template <class C>
HF_DEVICE void send_sums(const Block<C>& block, int tile, int place) {
  Shared<C>& shared = block.shared;
  const int lane = gpu::lane_index();
  const int groups = block.params.slicing.groups;
  const int owner = block.owner_of(place);
  ptx::Barrier& arrived = shared.sums_arrived[tile & (kExchangeSlots - 1)][place / 2];
  const int floats = owner == block.rank ? kSquares + 1 : kStreams + 1;
  if (ptx::elect_one()) arrived.arrive_expecting(groups * floats * static_cast<int>(sizeof(float)));

  float sum = 0;
  add_parts<kProjectors, kTokensPerTile * kSums>(
      sum, &shared.slice_sums[tile & 1][0][place][min(lane, kSums - 1)]);
  const auto sum_of = [&](int entry) { return __shfl_sync(gpu::kAllLanes, sum, entry); };
  const float4 gate_dots = {sum_of(0), sum_of(1), sum_of(2), sum_of(3)};
  const float squares = sum_of(kSquares);
  float* inbox = shared.received.sums[tile & (kExchangeSlots - 1)] + block.rank * kInboxRowFloats;
  const auto target = [&](int entry) { return inbox + inbox_offset(block.params, place, entry); };
  if (lane < groups) {
    ptx::send(lane, target(0), gate_dots, arrived);
    ptx::send(lane, target(kSquares), squares, arrived);
  }
  if (lane >= kStreams && lane < kSquares) ptx::send(owner, target(lane), sum, arrived);
  __syncwarp();
}

// Leaves the token's gate in its stage, unless one was given. A half-warp has a token, and its lane
// l the sums 2 l and 2 l + 1.
template <class C>
HF_DEVICE void receive_sums(const Block<C>& block, int tile, int mixer, int place) {
  constexpr int kLanes = gpu::kWarpSize / 2;
  constexpr int kHalf = kMaxCluster / 2;
  const Step& step = block.params.step;
  const int entry = min(gpu::lane_index() % kLanes * 2, kSums - 2);
  const float scale = step.scale.as<float>()[0];
  const float2 base = step.base.as<float2>()[entry % kStreams / 2];
  const int slot = tile & (kExchangeSlots - 1);
  const auto* parts = reinterpret_cast<const float2*>(block.shared.received.sums[slot] +
                                                      inbox_offset(block.params, place, entry));
  block.shared.sums_arrived[slot][mixer].wait(tile / kExchangeSlots);
  float2 sum{};
  add_parts<kHalf, kInboxRowFloats / 2>(sum, parts);
  if (block.params.slicing.groups > kHalf)
    add_parts<kHalf, kInboxRowFloats / 2>(sum, parts + kHalf * kInboxRowFloats / 2);

  const int token = block.token(tile, place);
  if (block.owner_of(place) == block.rank && block.exists(token)) {
    step.saved.as<float2>()[std::int64_t{token} * (kSums / 2) + entry / 2] = sum;
  }
  const float squares = __shfl_sync(gpu::kAllLanes, sum.x, kSquares / 2, kLanes);
  const float factor = inverse_rms(squares, kStreams * block.params.width, step.norm_eps);
  const float2 gate = {gate_of(logit_of(sum.x, factor, scale, base.x), step.eps),
                       gate_of(logit_of(sum.y, factor, scale, base.y), step.eps)};
  if (entry < kStreams && !step.given_gate)
    reinterpret_cast<float2&>(block.shared.stages[C::slot(tile)].gate[place][entry]) = gate;
  block.shared.gated[C::slot(tile)][mixer].arrive_for_warp();
}

}  // namespace hyperfuse::mhc::sm90
