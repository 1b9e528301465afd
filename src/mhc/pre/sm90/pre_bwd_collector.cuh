// The collector warp of pre_bwd.cu polls for every block's part of grad_gate. The other blocks may
// not be resident, so when it has waited too long it publishes their parts itself.
#pragma once

#include "mhc/pre/sm90/pre_bwd_publisher.cuh"

namespace hyperfuse::mhc::sm90::backward {

// Gives the consumers their coefficients, with what follows from grad_gate. Lane 4 g + t has stream
// t of token g.
template <class C>
class GateCollector {
 public:
  HF_DEVICE explicit GateCollector(const Block<C>& block) : block_(block), params_(block.params) {}

  HF_DEVICE void run() {
    HF_NO_UNROLL
    for (int tile = 0; block_.has_tile(tile); ++tile) {
      block_.shared.published[C::stage_index(tile)].wait(C::phase(tile));
      finish(tile, collect(tile));
    }
  }

 private:
  static constexpr int kPatience = 128;  // In polls, of about a microsecond each.

  // The parts leave no registers for what follows from these.
  static HF_DEVICE int lane_g() { return gpu::unhoisted_lane_index() / 4; }
  static HF_DEVICE int lane_t() { return gpu::unhoisted_lane_index() % 4; }

  HF_DEVICE int token_of(int tile) const { return block_.first_token(tile) + lane_g(); }
  HF_DEVICE bool exists(int tile) const { return token_of(tile) < params_.token_count; }

  // The lane's entry of each vector that the publishers describe.
  struct Dots {
    float with_grad, with_y;
  };

  // Adds up the lane's vectors of the parts, which the lanes of a token take in turn. Returns
  // whether any is absent.
  template <int kFirst = 0>
  HF_DEVICE bool add_parts(int tile, float (&sums)[kStreams]) const {
    // Beside the sums so far, the registers hold fewer.
    constexpr int kCount = kFirst == 0 ? kMaxBackwardTiles : kMaxBackwardTiles * 3 / 4;
    const int vectors = params_.gate_vectors - kFirst;
    const uint4* source = block_.gate_parts(token_of(tile)) + kFirst + lane_t();
    const int count = exists(tile) ? vectors - lane_t() : 0;
    uint4 parts[kCount / 4];
    HF_UNROLL
    for (int i = 0; i < kCount; i += 4)
      parts[i / 4] = i < count ? ptx::load_relaxed(source + i) : uint4{};
    std::uint32_t largest = 0;
    HF_UNROLL
    for (const uint4& part : parts) {
      const std::uint32_t words[kStreams] = {part.x, part.y, part.z, part.w};
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        sums[j] += __uint_as_float(words[j]);
        largest = max(largest, words[j]);
      }
    }
    if (gpu::warp_any(largest == kAbsentPart)) return true;
    if constexpr (kFirst + kCount < kMaxBackwardTiles * C::kGateVectors) {
      if (vectors > kCount) return add_parts<kFirst + kCount>(tile, sums);
    }
    return false;
  }

  // Over the lanes that have taken this vector.
  static HF_DEVICE float total(const float (&sums)[kStreams], int vector) {
    float own[kStreams];
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j) own[j] = lane_t() % C::kGateVectors == vector ? sums[j] : 0;
    const int lane = gpu::unhoisted_lane_index();
    return gpu::quad_reduce_scatter(own, {lane ^ 1, lane ^ 2});
  }

  HF_DEVICE Dots collect(int tile) {
    int polls = is_alone_ ? 1 : kPatience;
    is_alone_ = false;
    HF_NO_UNROLL
    while (true) {
      HF_NO_UNROLL
      for (; polls > 0; --polls) {
        float sums[kStreams] = {};
        if (!add_parts(tile, sums)) [[likely]]
          return {total(sums, 0), C::kNorm ? total(sums, 1) : 0};
      }
      publish_absent_parts(tile);
      is_alone_ = true;
      polls = 1;
    }
  }

  HF_DEVICE void publish_absent_parts(int tile) const {
    using T = typename C::T;
    const auto width = static_cast<unsigned>(params_.backward.forward.width);
    HF_NO_UNROLL
    for (int other = 0; other < params_.column_tiles; ++other) {
      const uint4* part = block_.gate_parts(token_of(tile)) + (other + 1) * C::kGateVectors - 1;
      if (!gpu::warp_any(exists(tile) && ptx::load_relaxed(part).x == kAbsentPart)) continue;
      const auto weights = [&](int unit) {
        return NormWeights::load<T>(params_.backward.forward,
                                    other * kBackwardColumns + unit * kLaneColumns, lane_t());
      };
      publish_gate_part<1>(
          block_, tile, other, weights, [&](std::uint32_t (&words)[4], int row, int unit) {
            // The shuffle keeps the rows' addresses from being hoisted, for which there are no
            // registers.
            const unsigned token = __shfl_sync(gpu::kAllLanes, token_of(tile), gpu::lane_index());
            const unsigned column = other * kBackwardColumns + unit * kLaneColumns + 2 * lane_t();
            HF_UNROLL
            for (int i = 0; i < 2; ++i) {
              const int source = row + i;
              // NOLINTBEGIN(readability-avoid-nested-conditional-operator)
              const InputPtr array = source < kStreams ? params_.x
                                     : source == kHRow ? params_.previous.forward.h
                                                       : params_.backward.grad_y;
              // NOLINTEND(readability-avoid-nested-conditional-operator)
              const unsigned source_row = source < kStreams ? token * kStreams + source : token;
              const T* first = array.as<T>() + (std::uint64_t{source_row} * width + column);
              HF_UNROLL
              for (int next = 0; next < 2; ++next) {
                words[2 * next + i] =
                    gpu::load_if<2>(exists(tile) && column + next * kLaneColumns < width,
                                    first + next * kLaneColumns)
                        .words[0];
              }
            }
          });
    }
  }

  // A missing token gets zeros.
  HF_DEVICE void finish(int tile, Dots totals) const {
    const int t = lane_t();
    const bool is_real = exists(tile);
    const std::int64_t token = token_of(tile);
    const auto& grads =
        params_.tokens.coefficient_grads.template as<CoefficientGrads<kStreams, float>>()[token];
    const bool adds = !params_.backward.forward.given_gate;
    const GateSlopes slopes =
        is_real && adds ? params_.tokens.gate_slopes[token * kStreams + t] : GateSlopes{};
    float2 dots[kRowTiles];
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows)
      dots[rows] = is_real
                       ? reinterpret_cast<const float2*>(grads.dots)[rows * kRowsPerTile / 2 + t]
                       : float2{};
    const float gate = is_real ? grads.gate[t] : 0;
    float x_factor = is_real ? grads.x_factor : 0;
    const PostParams& previous = params_.previous.forward;
    const float post = C::kPost && is_real ? previous.post.as<float>()[token * kStreams + t] : 0;
    const auto identity = [&](int j) { return j == t ? 1.0F : 0.0F; };
    const float4 comb = C::kPost && is_real && previous.comb
                            ? previous.comb.as<float4>()[token * kStreams + t]
                            : float4{identity(0), identity(1), identity(2), identity(3)};
    float grad_gate = totals.with_grad;
    const float factor = C::kNorm ? block_.out_norm_factor(token_of(tile)) : 0;
    float pull = 0;  // NOLINT(misc-const-correctness): the norm sets it.
    if constexpr (C::kNorm) {
      pull = gpu::warp_reduce_sum<kStreams>(gate * totals.with_grad) * factor * factor *
             params_.inverse_width;
      grad_gate = fmaf(-pull, totals.with_y, grad_gate);
    }
    if (adds) {
      x_factor += gpu::warp_reduce_sum<kStreams>(grad_gate * slopes.x_factor);
      const auto dot = [&](int odd) {
        return __shfl_sync(gpu::kAllLanes, grad_gate * slopes.dot, 2 * t + odd, kStreams);
      };
      const float2 of_gate = {dot(0), dot(1)};
      if (2 * t < kStreams) dots[0] = of_gate;
    }
    const auto parts = [&](int rows) { return gpu::split(dots[rows].x, dots[rows].y); };

    TileCoefficients& target = block_.shared.coefficients;
    const int lane = gpu::unhoisted_lane_index();
    block_.shared.taken.wait(tile - 1);
    target.first_dots[lane] = {parts(0).high, parts(0).low, parts(1).high, parts(1).low};
    target.last[lane] = {parts(2), x_factor, pull};
    target.gate[lane / 4][t] = gate;
    target.post[lane / 4][t] = post;
    target.comb[lane / 4][t] = comb;
    if (C::kNorm && t == 0) target.out_norm_factor[lane / 4] = factor;
    block_.shared.gated.arrive_for_warp();
    if (block_.column_tile == 0) store_terms(tile, grad_gate, slopes);
  }

  HF_DEVICE void store_terms(int tile, float grad_gate, const GateSlopes& slopes) const {
    const float scale_term = gpu::warp_reduce_sum<kStreams>(grad_gate * slopes.scale_term);
    if (!exists(tile)) return;
    const std::int64_t token = token_of(tile);
    const std::int64_t tokens = params_.token_count;
    if (params_.backward.forward.given_gate) {
      params_.backward.grad_given_gate.template as<float>()[token * kStreams + lane_t()] =
          grad_gate;
      return;
    }
    params_.tokens.terms[lane_t() * tokens + token] = grad_gate * slopes.term;
    if (lane_t() == 0) params_.tokens.terms[mix_count(kStreams) * tokens + token] = scale_term;
  }

  const Block<C>& block_;
  const Params& params_;
  bool is_alone_ = false;  // The last tile's parts did not come, so this one's get no long wait.
};

}  // namespace hyperfuse::mhc::sm90::backward
