// How a token's sums cross the cluster. A half-warp has a token, and its lane l the sums 2 l and
// 2 l + 1. Every block needs the gate's sums and the squares; only the token's owner needs the
// rest.
#pragma once

#include "mhc/formulas.hpp"
#include "mhc/sm90/block.cuh"

namespace hyperfuse::mhc::sm90 {

inline constexpr int kHalfWarp = gpu::kWarpSize / 2;

HF_DEVICE int half_lane() { return gpu::lane_index() % kHalfWarp; }

// Where in a tile this half-warp's token is.
HF_DEVICE int place_of(int mover) { return 2 * mover + gpu::lane_index() / kHalfWarp; }

HF_DEVICE float from_half_lane(float value, int lane) {
  return __shfl_sync(gpu::kAllLanes, value, lane, kHalfWarp);
}

template <class C>
class Exchange {
 public:
  HF_DEVICE Exchange(const Block<C>& block, int mover)
      : block_(block),
        mover_(mover),
        
        scale_(block.params.step.scale.template as<float>()[0]),
        base_(block.params.step.base.template as<float2>()[half_lane() % 2]) {
    const int owned = (block.owner_of(2 * mover) == block.rank ? 1 : 0) +
                      (block.owner_of(2 * mover + 1) == block.rank ? 1 : 0);
    const int floats = 2 * (kStreams + 1) + owned * (kSquares - kStreams);
    expected_bytes_ = block.params.slicing.groups * floats * static_cast<int>(sizeof(float));
  }

  HF_DEVICE void send(int tile) const {
    Shared<C>& shared = block_.shared;
    const int lane = half_lane();
    ptx::Barrier& arrived = shared.sums_arrived[tile & 1][mover_];
    if (ptx::elect_one()) arrived.arrive_expecting(expected_bytes_);

    shared.projected[tile & 1].wait(tile >> 1);
    const float2 sum = add_pairs<kProjectors>(shared.slice_sums[tile & 1], {});
    const float4 gate_dots = {from_half_lane(sum.x, 0), from_half_lane(sum.y, 0),
                              from_half_lane(sum.x, 1), from_half_lane(sum.y, 1)};
    const float squares = from_half_lane(sum.x, kSquares / 2);
    float* target = shared.received.sums[tile & 1][block_.rank][place_of(mover_)];
    if (lane >= kStreams / 2 && lane < kSquares / 2) {
      ptx::send(block_.owner_of(place_of(mover_)), target + 2 * lane, sum, arrived);
    }
    if (lane < block_.params.slicing.groups) {
      ptx::send(lane, target, gate_dots, arrived);
      ptx::send(lane, target + kSquares, squares, arrived);
    }
  }

  HF_DEVICE void receive(int tile, float (&gate)[kStreams]) const {
    const Params& params = block_.params;
    constexpr int kHalf = kMaxCluster / 2;
    const auto& parts = block_.shared.received.sums[tile & 1];
    block_.shared.sums_arrived[tile & 1][mover_].wait(tile >> 1);
    float2 sum = add_pairs<kHalf>(parts, {});
    if (params.slicing.groups > kHalf) sum = add_pairs<kHalf>(parts + kHalf, sum);

    const int token = block_.token(tile, place_of(mover_));
    if (block_.owner_of(place_of(mover_)) == block_.rank && half_lane() < kSums / 2 && block_.exists(token)) {
      reinterpret_cast<float2*>(params.step.saved.as<float>() + std::int64_t{token} * kSums)[half_lane()] = sum;
    }

    const float factor = inverse_rms(from_half_lane(sum.x, kSquares / 2), kStreams * params.width,
                                     params.step.norm_eps);
    const float even = gate_of(logit_of(sum.x, factor, scale_, base_.x), params.step.eps);
    const float odd = gate_of(logit_of(sum.y, factor, scale_, base_.y), params.step.eps);
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) gate[i] = from_half_lane(i % 2 == 0 ? even : odd, i / 2);
  }

 // The output norm's second exchange. `squares` is this lane's part.
  HF_DEVICE void send_y_squares(int tile, float squares) const {
    const int groups = block_.params.slicing.groups;
    ptx::Barrier& arrived = block_.shared.y_squares_arrived[tile & 1][mover_];
    if (ptx::elect_one()) arrived.arrive_expecting(2 * groups * static_cast<int>(sizeof(float)));
    squares = gpu::lanes_sum<kHalfWarp>(squares);
    if (half_lane() < groups) {
      ptx::send(half_lane(), &block_.shared.received.y_squares[tile & 1][place_of(mover_)][block_.rank], squares, arrived);
    }
  }

  HF_DEVICE float receive_y_squares(int tile) const {
    block_.shared.y_squares_arrived[tile & 1][mover_].wait(tile >> 1);
    float parts[kMaxCluster];
    gpu::load_floats<4>(parts, block_.shared.received.y_squares[tile & 1][place_of(mover_)]);
    float sum = 0;
    HF_UNROLL
    for (int i = 0; i < kMaxCluster; ++i) sum += parts[i];
    return sum;
  }

 private:
  // Adds this lane's pair of each part to `sum`, in order.
  template <int kCount>
  HF_DEVICE float2 add_pairs(const float (*parts)[kTokensPerTile][kSums], float2 sum) const {
    const int first = 2 * min(half_lane(), kSums / 2 - 1);
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float2 part = reinterpret_cast<const float2&>(parts[i][place_of(mover_)][first]);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    return sum;
  }

  const Block<C>& block_;
  int mover_, expected_bytes_;
  float scale_;
  float2 base_;
};

}  // namespace hyperfuse::mhc::sm90
