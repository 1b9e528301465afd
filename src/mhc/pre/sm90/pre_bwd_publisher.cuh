// grad_gate[i] = grad_y . x[i] spans the blocks that share a token's columns, so the publisher warp
// of pre_bwd.cu writes its block's part to global memory.
//
// With the output norm, grad_y = weight factor g - a multiple of y, which spans those blocks too.
// So a part is two vectors: (weight factor g) . x[i], and y . x[i]. The second follows from the
// products of the streams with each other, which the tensor cores find much faster than they could
// be given y.
#pragma once

#include "mhc/pre/sm90/pre_bwd_storage.cuh"

namespace hyperfuse::mhc::sm90::backward {

// Two rows of every token, in two units of columns: words 0 and 2 are of the first row.
using TwoRows = std::uint32_t[4];

// The dot products of two rows with a third. The MMA pairs every token with every other, and lane
// 4 g + g / 2 has token g's own.
template <class T>
class RowProducts {
 public:
  static HF_DEVICE bool is_in_lane() {
    const int lane = gpu::unhoisted_lane_index();
    return lane % 4 == lane / 8;
  }

  HF_DEVICE void add(const TwoRows& rows, std::uint32_t first_unit, std::uint32_t second_unit) {
    (std::is_same_v<T, gpu::bf16> ? ptx::mma_bf16 : ptx::mma_fp16)(sums_, rows, first_unit,
                                                                   second_unit);
  }

  HF_DEVICE float operator[](int row) const {
    return lane_g() % 2 == 0 ? sums_[2 * row] : sums_[2 * row + 1];
  }

 private:
  float sums_[4] = {};
};

// A token's dot products of one vector with the sources of `post`.
struct SourceDots {
  float x[kStreams], h;
};

// Calls body(unit, rows) for each pair of units. `rows` has kCount TwoRows: the streams' two, and
// then grad_y's, which has it beside h or else beside the last stream.
template <class C, int kCount, int kBatch>
HF_DEVICE void for_units(auto load, auto body) {
#pragma unroll(kBatch > 1 ? (C::kNorm ? 2 : 8) : 1)
  for (int first = 0; first < kPanels * kPanelUnits; first += 2 * kBatch) {
    TwoRows rows[kBatch][kCount];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if constexpr (kCount > 2)
        load(rows[i][2], C::kPost ? kGradYRow : kGradYRow - 1, first + 2 * i);
      load(rows[i][0], 0, first + 2 * i);
      load(rows[i][1], 2, first + 2 * i);
    }
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) body(first + 2 * i, rows[i]);
  }
}

// A token's dot products of each stream with each.
struct StreamDots {
  float values[kStreams][kStreams];

  template <class C, int kBatch>
  static HF_DEVICE StreamDots find(auto load) {
    // The first two streams with each of themselves, and the last two with each of the four.
    RowProducts<typename C::T> of_first[2];
    RowProducts<typename C::T> of_last[kStreams];
    for_units<C, 2, kBatch>(load, [&](int /*unit*/, const TwoRows* rows) {
      HF_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        const std::uint32_t* other = &rows[i / 2][i % 2];
        if (i < 2) of_first[i].add(rows[0], other[0], other[2]);
        of_last[i].add(rows[1], other[0], other[2]);
      }
    });
    StreamDots dots;
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      HF_UNROLL
      for (int j = 0; j <= i; ++j)
        dots.values[i][j] = dots.values[j][i] = i < 2 ? of_first[j][i] : of_last[j][i - 2];
    }
    return dots;
  }
};

// `post` is linear, so it is applied to the dot products, and not to every column.
template <class C>
HF_DEVICE void store_part(const Block<C>& block, int token, int vector, const SourceDots& dots) {
  std::uint32_t parts[kStreams];
  if constexpr (C::kPost) {
    const PostWeights<kStreams> weights(block.params.previous.forward, token);
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j)
      parts[j] = __float_as_uint(mixed(j, weights.post, weights.comb, dots.h, dots.x));
  } else {
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j) parts[j] = __float_as_uint(dots.x[j]);
  }
  ptx::store_relaxed(block.gate_parts(token) + vector, {parts[0], parts[1], parts[2], parts[3]});
}

// From the sources' dot products with each stream and with h.
template <class C>
HF_DEVICE SourceDots dots_with_y(const Block<C>& block, int token, const StreamDots& of_streams,
                                 const SourceDots& with_h) {
  const auto* grads =
      block.params.tokens.coefficient_grads.template as<CoefficientGrads<kStreams, float>>();
  float gate[kStreams];
  gpu::load_floats<kStreams>(gate, grads[token].gate);
  SourceDots shares{{gate[0], gate[1], gate[2], gate[3]}, 0};  // Of each source in y.
  if constexpr (C::kPost) {
    const PostWeights<kStreams> weights(block.params.previous.forward, token);
    shares.h = collapsed(gate, weights.post);
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      const float* row = weights.comb + i * kStreams;
      shares.x[i] = collapsed(gate, {row[0], row[1], row[2], row[3]});
    }
  }
  SourceDots dots{{}, fmaf(shares.h, with_h.h, collapsed(shares.x, with_h.x))};
  HF_UNROLL
  for (int i = 0; i < kStreams; ++i) {
    dots.x[i] = collapsed(shares.x, of_streams.values[i]);
    if constexpr (C::kPost) dots.x[i] = fmaf(shares.h, with_h.x[i], dots.x[i]);
  }
  return dots;
}

// The dot products of the sources with the row whose words `other(unit, rows)` returns.
template <class C, int kBatch>
HF_DEVICE SourceDots dots_with(auto load, auto other) {
  RowProducts<typename C::T> products[3];
  for_units<C, 3, kBatch>(load, [&](int unit, const TwoRows* rows) {
    const uint2 words = other(unit, rows);
    HF_UNROLL
    for (int i = 0; i < (C::kPost ? 3 : 2); ++i) products[i].add(rows[i], words.x, words.y);
  });
  return {{products[0][0], products[0][1], products[1][0], products[1][1]}, products[2][1]};
}

// `load(rows, row, unit)` reads TwoRows of the column tile, and `weights_of(unit)` returns
// NormWeights. Whichever block runs this gets the same bits. It goes over the tile once for each
// kind of product, since the registers hold no more.
template <int kBatch, class C>
HF_DEVICE void publish_gate_part(const Block<C>& block, int tile, int column_tile, auto weights_of,
                                 auto load) {
  using T = typename C::T;
  const auto token = [&] { return block.first_token(tile) + gpu::unhoisted_lane_index() / 4; };
  const auto stores = [&] {
    return RowProducts<T>::is_in_lane() && token() < block.params.token_count;
  };
  if constexpr (C::kNorm) {
    const StreamDots of_streams = StreamDots::find<C, kBatch>(load);
    SourceDots with_h{};  // NOLINT(misc-const-correctness): `post` sets it.
    if constexpr (C::kPost) {
      with_h = dots_with<C, kBatch>(
          load, [](int /*unit*/, const TwoRows* rows) { return uint2{rows[2][1], rows[2][3]}; });
    }
    if (stores())
      store_part(block, token(), column_tile * C::kGateVectors + 1,
                 dots_with_y(block, token(), of_streams, with_h));
  }
  const float factor = C::kNorm ? block.out_norm_factor(token()) : 1;
  const SourceDots with_grad = dots_with<C, kBatch>(load, [&](int unit, const TwoRows* rows) {
    const std::uint32_t* grad = &rows[2][C::kPost ? 0 : 1];
    if (!C::kNorm) return uint2{grad[0], grad[2]};
    const NormWeights weights = weights_of(unit);
    const auto weighted = [&](int i) {
      return gpu::pack<T>(gpu::unpack<T>(grad[2 * i], 0) * factor * weights.of_unit[i].x,
                          gpu::unpack<T>(grad[2 * i], 1) * factor * weights.of_unit[i].y);
    };
    return uint2{weighted(0), weighted(1)};
  });
  if (stores()) store_part(block, token(), column_tile * C::kGateVectors, with_grad);
}

template <class C>
HF_DEVICE void publish_gate_parts(const Block<C>& block) {
  HF_NO_UNROLL
  for (int tile = 0; block.has_tile(tile); ++tile) {
    const int stage = C::stage_index(tile);
    block.for_coefficients(tile, ptx::prefetch_l1);  // For the collector too.
    block.shared.loaded[stage].wait(C::phase(tile));
    const int lane = gpu::unhoisted_lane_index();
    const std::uint32_t first =
        block.shared.inputs[stage][0].matrix_address(lane / 8 % 2, lane / 16, lane);
    publish_gate_part<2>(
        block, tile, block.column_tile,
        [&](int unit) { return block.shared.norm_weights[unit / 2][lane % 4]; },
        [&](TwoRows& rows, int row, int unit) {
          ptx::ldmatrix(rows, C::Inputs::moved(first, unit / kPanelUnits * C::kRows + row,
                                               unit % kPanelUnits));
        });
    block.shared.published[stage].arrive_for_warp();
  }
}

}  // namespace hyperfuse::mhc::sm90::backward
