// grad_gate[i] = grad_y . x[i], across the blocks that share a token's columns. One warp publishes
// its block's part in global memory, and another polls for all the parts.
//
// With the output norm, the parts are those of the dot products with weight g, where g is the
// gradient of the norm's result. The collector finds the rest from those, and from what the forward
// saved.
//
// The other blocks may not be resident, so a warp that has waited too long publishes theirs too.
#pragma once

#include "mhc/pre/sm90/pre_bwd_storage.cuh"

namespace hyperfuse::mhc::sm90::backward {

// `load(words, row, unit)` gives an A operand: two rows of every token, in two units
// of the column tile. `weights_of(unit)` returns their NormWeights. Whichever block runs this gets
// the same bits.
template <int kBatch, class C>
HF_DEVICE void publish_gate_part(const Block<C>& block, int tile, int column_tile, auto weights_of,
                                 auto load) {
  constexpr bool kScalesEarly = C::kNorm && std::is_same_v<typename C::T, gpu::fp16>;
  const float factor =
      kScalesEarly ? block.out_norm(block.first_token(tile) + lane_g(), 0).factor : 1;
  constexpr auto mma = std::is_same_v<typename C::T, gpu::bf16> ? ptx::mma_bf16 : ptx::mma_fp16;
  // NOLINTBEGIN(misc-const-correctness): `mma` writes them.
  float of_x[2][4] = {};
  float of_h[4] = {};
  // NOLINTEND(misc-const-correctness)
#pragma unroll(kBatch > 1 ? 8 : 1)
  for (int first = 0; first < kPanels * kPanelUnits; first += 2 * kBatch) {
    std::uint32_t words[kBatch][3][4];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      load(words[i][2], C::kPost ? kGradYRow : kGradYRow - 1, first + 2 * i);
      load(words[i][0], 0, first + 2 * i);
      load(words[i][1], 2, first + 2 * i);
    }
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const auto& rows = words[i];
      const auto multiply = [&](std::uint32_t first_unit, std::uint32_t second_unit) {
        if constexpr (C::kPost) mma(of_h, rows[2], first_unit, second_unit);
        mma(of_x[0], rows[0], first_unit, second_unit);
        mma(of_x[1], rows[1], first_unit, second_unit);
      };
      const std::uint32_t* grad_y = &rows[2][C::kPost ? 0 : 1];
      if constexpr (C::kNorm) {
        const auto weights = weights_of(first + 2 * i);
        const gpu::SplitPair units[2] = {weights.times(0, grad_y[0], factor),
                                         weights.times(1, grad_y[2], factor)};
        multiply(units[0].high, units[1].high);
        multiply(units[0].low, units[1].low);
      } else {
        multiply(grad_y[0], grad_y[2]);
      }
    }
  }
  // The products pair every token with every other, and one lane has each entry of the diagonal.
  const int token = block.first_token(tile) + lane_g();
  if (lane_t() != lane_g() / 2 || token >= block.params.token_count) return;
  const auto diagonal = [](const float (&sums)[4], int second) {
    return lane_g() % 2 == 0 ? sums[2 * second] : sums[2 * second + 1];
  };
  const float dots[kStreams] = {diagonal(of_x[0], 0), diagonal(of_x[0], 1), diagonal(of_x[1], 0),
                                diagonal(of_x[1], 1)};
  // `post` is linear, so it is applied to the dot products, and not to every column.
  std::uint32_t parts[kStreams];
  if constexpr (C::kPost) {
    const PostWeights<kStreams> weights(block.params.previous.forward, token);
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j)
      parts[j] = __float_as_uint(mixed(j, weights.post, weights.comb, diagonal(of_h, 1), dots));
  } else {
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j) parts[j] = __float_as_uint(dots[j]);
  }
  ptx::store_relaxed(block.gate_parts(token) + column_tile,
                     {parts[0], parts[1], parts[2], parts[3]});
}

template <class C>
HF_DEVICE void publish_gate_parts(const Block<C>& block) {
  HF_NO_UNROLL
  for (int tile = 0; block.has_tile(tile); ++tile) {
    const int stage = C::stage_index(tile);
    block.for_coefficients(tile, ptx::prefetch_l1);  // For the collector too.
    block.shared.loaded[stage].wait(C::phase(tile));
    const int matrix = gpu::lane_index() / 8;
    const std::uint32_t first =
        block.shared.inputs[stage][0].matrix_address(matrix % 2, matrix / 2);
    publish_gate_part<2>(
        block, tile, block.column_tile,
        [&](int unit) { return block.shared.norm_weights[unit / 2][lane_t()]; },
        [&](std::uint32_t (&words)[4], int row, int unit) {
          ptx::ldmatrix(words, C::Inputs::moved(first, unit / kPanelUnits * C::kRows + row,
                                                unit % kPanelUnits));
        });
    block.shared.published[stage].arrive_for_warp();
  }
}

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

  // The lanes of a token take its parts in turn.
  HF_DEVICE float collect(int tile) {
    int polls = is_alone_ != 0 ? kPatience : 0;
    is_alone_ = 0;
    HF_NO_UNROLL
    while (true) {
      const uint4* source = block_.gate_parts(token_of(tile)) + lane_t();
      const int count = exists(tile) ? params_.column_tiles - lane_t() : 0;
      uint4 parts[kMaxBackwardTiles / 4];
      HF_UNROLL
      for (int i = 0; i < kMaxBackwardTiles; i += 4)
        parts[i / 4] = i < count ? ptx::load_relaxed(source + i) : uint4{};
      float sums[kStreams] = {};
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
      if (!gpu::warp_any(largest == kAbsentPart)) return gpu::quad_reduce_scatter(sums);
      if (++polls > kPatience) [[unlikely]] {
        publish_absent_parts(tile);
        is_alone_ = 1;
      }
    }
  }

  HF_DEVICE void publish_absent_parts(int tile) const {
    using T = typename C::T;
    const auto width = static_cast<unsigned>(params_.backward.forward.width);
    HF_NO_UNROLL
    for (int other = 0; other < params_.column_tiles; ++other) {
      const uint4* part = block_.gate_parts(token_of(tile)) + other;
      if (!gpu::warp_any(exists(tile) && ptx::load_relaxed(part).x == kAbsentPart)) continue;
      const auto weights = [&](int unit) {
        return NormWeights<T>::load(params_.backward.forward,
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

  // Turns `gate` and the publishers' sum into TileCoefficients' gate and grad_gate. Returns `pull`.
  HF_DEVICE float undo_norm(OutNormTerms norm, float& gate, float& dot) const {
    if constexpr (std::is_same_v<typename C::T, gpu::bf16>) dot *= norm.factor;
    const float pull = gpu::warp_reduce_sum<kStreams>(gate * dot) * params_.inverse_width;
    dot = fmaf(-pull * norm.factor, norm.y_dot, dot);
    gate *= norm.factor;
    return pull;
  }

  // A missing token gets zeros.
  HF_DEVICE void finish(int tile, float grad_gate) const {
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
    float gate = is_real ? grads.gate[t] : 0;
    float x_factor = is_real ? grads.x_factor : 0;
    const PostParams& previous = params_.previous.forward;
    const float post = C::kPost && is_real ? previous.post.as<float>()[token * kStreams + t] : 0;
    const auto identity = [&](int j) { return j == t ? 1.0F : 0.0F; };
    const float4 comb = C::kPost && is_real && previous.comb
                            ? previous.comb.as<float4>()[token * kStreams + t]
                            : float4{identity(0), identity(1), identity(2), identity(3)};
    const float pull =
        C::kNorm ? undo_norm(block_.out_norm(token_of(tile), t), gate, grad_gate) : 0;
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
  int is_alone_ = 0;  // The last tile's parts did not come, so this one's get no long wait.
};

}  // namespace hyperfuse::mhc::sm90::backward
