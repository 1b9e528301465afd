// How a token's sums cross the cluster. A warp has a token, and its lane l the sum l. Every block
// needs the gate's sums and the squares; only the token's owner needs the rest.
#pragma once

#include "mhc/formulas.hpp"
#include "mhc/sm90/block.cuh"

namespace hyperfuse::mhc::sm90 {

// Adds this lane's entry of each part to `sum`, in order.
template <int kCount>
HF_DEVICE float add_parts(const float (*parts)[kTokensPerTile][kSums], int place, float sum) {
  const int entry = min(gpu::lane_index(), kSums - 1);
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) sum += parts[i][place][entry];
  return sum;
}

template <class C>
HF_DEVICE void send_sums(const Block<C>& block, int tile, int place) {
  Shared<C>& shared = block.shared;
  const int lane = gpu::lane_index();
  const int groups = block.params.slicing.groups;
  const int owner = block.owner_of(place);
  ptx::Barrier& arrived = shared.sums_arrived[tile & 1][place];
  const int floats = owner == block.rank ? kSquares + 1 : kStreams + 1;
  if (ptx::elect_one()) arrived.arrive_expecting(groups * floats * static_cast<int>(sizeof(float)));

  const float sum = add_parts<kProjectors>(shared.slice_sums[tile & 1], place, 0);
  const auto sum_of = [&](int entry) { return __shfl_sync(gpu::kAllLanes, sum, entry); };
  const float4 gate_dots = {sum_of(0), sum_of(1), sum_of(2), sum_of(3)};
  const float squares = sum_of(kSquares);
  float* target = shared.received.sums[tile & 1][block.rank][place];
  if (lane < groups) {
    ptx::send(lane, target, gate_dots, arrived);
    ptx::send(lane, target + kSquares, squares, arrived);
  }
  if (lane >= kStreams && lane < kSquares) ptx::send(owner, target + lane, sum, arrived);
  __syncwarp();
}

// Leaves the token's gate in its stage, unless one was given.
template <class C>
HF_DEVICE void receive_sums(const Block<C>& block, int tile, int place, Stage<C>& stage) {
  constexpr int kHalf = kMaxCluster / 2;
  const Step& step = block.params.step;
  const int lane = gpu::lane_index();
  const float scale = step.scale.as<float>()[0];
  const float base = step.base.as<float>()[lane % kStreams];
  const auto& parts = block.shared.received.sums[tile & 1];
  block.shared.sums_arrived[tile & 1][place].wait(tile >> 1);
  float sum = add_parts<kHalf>(parts, place, 0);
  if (block.params.slicing.groups > kHalf) sum = add_parts<kHalf>(parts + kHalf, place, sum);

  const int token = block.token(tile, place);
  if (block.owner_of(place) == block.rank && lane < kSums && block.exists(token)) {
    step.saved.as<float>()[std::int64_t{token} * kSums + lane] = sum;
  }
  const float factor = inverse_rms(__shfl_sync(gpu::kAllLanes, sum, kSquares),
                                   kStreams * block.params.width, step.norm_eps);
  const float gate = gate_of(logit_of(sum, factor, scale, base), step.eps);
  if (lane < kStreams && !step.given_gate) stage.gate[place][lane] = gate;
}

}  // namespace hyperfuse::mhc::sm90
