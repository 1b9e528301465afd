// How a token's sums cross the cluster. A warp has a token, and its lane l the sum l. Every block
// needs the gate's sums and the squares; only the token's owner needs the rest.
#pragma once

#include "mhc/formulas.hpp"
#include "mhc/sm90/block.cuh"

namespace hyperfuse::mhc::sm90 {

// Read afresh each time, so that nothing derived from it is kept in a projector's few free
// registers.
HF_DEVICE int current_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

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

template <int kCount, int kStride>
HF_DEVICE float add_parts(const float* first, float sum) {
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) sum += first[i * kStride];
  return sum;
}

template <class C>
HF_DEVICE void send_sums(const Block<C>& block, int tile, int place) {
  Shared<C>& shared = block.shared;
  const int lane = current_lane();
  const int groups = block.params.slicing.groups;
  const int owner = block.owner_of(place);
  ptx::Barrier& arrived = shared.sums_arrived[tile & (kExchangeSlots - 1)][place];
  const int floats = owner == block.rank ? kSquares + 1 : kStreams + 1;
  if (ptx::elect_one()) arrived.arrive_expecting(groups * floats * static_cast<int>(sizeof(float)));

  const float sum = add_parts<kProjectors, kTokensPerTile * kSums>(
      &shared.slice_sums[tile & 1][0][place][min(lane, kSums - 1)], 0);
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

// Leaves the token's gate in its stage, unless one was given.
template <class C>
HF_DEVICE void receive_sums(const Block<C>& block, int tile, int place) {
  constexpr int kHalf = kMaxCluster / 2;
  const Step& step = block.params.step;
  const int lane = current_lane();
  const float scale = step.scale.as<float>()[0];
  const float base = step.base.as<float>()[lane % kStreams];
  const int slot = tile & (kExchangeSlots - 1);
  const float* parts =
      block.shared.received.sums[slot] + inbox_offset(block.params, place, min(lane, kSums - 1));
  block.shared.sums_arrived[slot][place].wait(tile / kExchangeSlots);
  float sum = add_parts<kHalf, kInboxRowFloats>(parts, 0);
  if (block.params.slicing.groups > kHalf)
    sum = add_parts<kHalf, kInboxRowFloats>(parts + kHalf * kInboxRowFloats, sum);

  const int token = block.token(tile, place);
  if (block.owner_of(place) == block.rank && lane < kSums && block.exists(token)) {
    step.saved.as<float>()[std::int64_t{token} * kSums + lane] = sum;
  }
  const float factor = inverse_rms(__shfl_sync(gpu::kAllLanes, sum, kSquares),
                                   kStreams * block.params.width, step.norm_eps);
  const float gate = gate_of(logit_of(sum, factor, scale, base), step.eps);
  if (lane < kStreams && !step.given_gate)
    block.shared.stages[C::slot(tile)].gate[place][lane] = gate;
  block.shared.gated[C::slot(tile)][place / 2].arrive_for_warp();
}

}  // namespace hyperfuse::mhc::sm90
