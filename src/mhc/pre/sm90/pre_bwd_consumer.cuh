// A consumer warp of pre_bwd.cu has one chunk of columns, in all the streams.
#pragma once

#include "mhc/pre/sm90/pre_bwd_storage.cuh"

namespace hyperfuse::mhc::sm90::backward {

// A warp's chunk of the output norm's weight, and a tile's term of its gradient.
template <class T>
class ChunkOfNorm {
 public:
  HF_DEVICE explicit ChunkOfNorm(const NormWeights<T> (*weights)[4]) : weights_(weights) {}

  // Returns grad_y for a pair of columns, from the gradient of the norm's result.
  HF_DEVICE float2 undo(int pair, std::uint32_t grad_word, const float (&y)[2], float pull) {
    const float2 weight = weights_[pair / 2][lane_t()].pair(pair % 2);
    const float2 grad = {gpu::unpack<T>(grad_word, 0), gpu::unpack<T>(grad_word, 1)};
    // A reduce-scatter over the tokens, as its terms come, since there is no register for each.
    float sum = exchange(4, grad.x * y[0], grad.y * y[1]);
    if (pair % 2 == 1) sum = exchange(8, sums_[0], sum);
    if (pair == kPairs - 1) sum = exchange(16, sums_[1], sum);
    sums_[pair % 2] = sum;
    return {fmaf(-pull, y[0], grad.x * weight.x), fmaf(-pull, y[1], grad.y * weight.y)};
  }

  // Only this thread adds there, so the order is fixed. The atomic spares it a register.
  HF_DEVICE void add_to(float* part, int columns_left, bool is_first) const {
    const int lane = gpu::unhoisted_lane_index();
    const int column = lane / 8 * kLaneColumns + 2 * (lane % 4) + lane / 4 % 2;
    if (column < columns_left && is_first) part[column] = sums_[1];
    if (column < columns_left && !is_first) atomicAdd(part + column, sums_[1]);
  }

 private:
  static HF_DEVICE float exchange(int distance, float low, float high) {
    const bool keeps_high = (gpu::lane_index() & distance) != 0;
    return (keeps_high ? high : low) +
           __shfl_xor_sync(gpu::kAllLanes, keeps_high ? low : high, distance);
  }

  const NormWeights<T> (*weights_)[4];
  float sums_[2] = {};
};

// A warp's chunk of a stage.
template <class C>
class Chunk {
  using T = typename C::T;
  static constexpr bool kPost = C::kPost;

 public:
  HF_DEVICE Chunk(typename C::Inputs& inputs, typename C::Later& later, int first_unit,
                  const TileCoefficients& coefficients)
      : inputs_(inputs), later_(later), first_unit_(first_unit) {
    const int lane = gpu::unhoisted_lane_index();
    // As in an MMA's fragment, lane 4 g + t has token g and the pair of columns 2 t.
    first_word_ = ptx::shared_address(inputs.unit(0, lane / 4, first_unit) + 2 * (lane % 4));
    const uint4 first = coefficients.first_dots[lane];
    const auto last = coefficients.last[lane];
    dots_[0] = {first.x, first.y};
    dots_[1] = {first.z, first.w};
    dots_[2] = last.dots;
    x_factor_ = last.x_factor;
    pull_ = last.pull;
    gpu::load_floats<kStreams>(gate_, coefficients.gate[lane / 4]);
    if constexpr (kPost) {
      gpu::load_floats<kStreams>(post_gradient_.weights[0], coefficients.post[lane / 4]);
      HF_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        gpu::load_floats<kStreams>(post_gradient_.weights[1 + i],
                                   &coefficients.comb[lane / 4][i].x);
      }
    }
  }

  // Turns x and h into their gradients.
  HF_DEVICE void run(const ChunkOfFn& fn, FnGradient<T>& grad_fn, ChunkOfNorm<T>& norm) {
    grad_fn.begin_tile(dots_);
    Pair next = load(0);
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Pair given = next;
      if (pair + 1 < kPairs) next = load(pair + 1);
      run_pair(given, pair, fn, grad_fn, norm);
    }
    if constexpr (kPost) write_post_sums();
  }

 private:
  struct Pair {
    std::uint32_t x[kStreams], grad_y, h = 0;
  };

  HF_DEVICE std::uint32_t streams_address(int pair) const {
    return C::Inputs::moved(inputs_.matrix_address(gpu::lane_index() / 8, first_unit_), 0, pair);
  }

  HF_DEVICE std::uint32_t& word(int row, int pair) const {
    return *static_cast<std::uint32_t*>(
        __cvta_shared_to_generic(C::Inputs::moved(first_word_, row, pair)));
  }

  HF_DEVICE Pair load(int pair) const {
    Pair loaded;
    ptx::ldmatrix(loaded.x, streams_address(pair));
    loaded.grad_y = word(kGradYRow, pair);
    if constexpr (kPost) loaded.h = word(kHRow, pair);
    return loaded;
  }

  HF_DEVICE void run_pair(const Pair& given, int pair, const ChunkOfFn& fn, FnGradient<T>& grad_fn,
                          ChunkOfNorm<T>& norm) {
    const auto at = [](std::uint32_t word, int odd) { return gpu::unpack<T>(word, odd); };
    std::uint32_t later[kStreams] = {};  // NOLINT(misc-const-correctness): `post` loads it.
    // The same for all lanes, so it takes no register.
    const auto later_offset = ptx::shared_address(&later_) - ptx::shared_address(&inputs_);
    if constexpr (kPost) ptx::ldmatrix(later, streams_address(pair) + later_offset);
    float x[2][kStreams];
    HF_UNROLL
    for (int i = 0; i < 2 * kStreams; ++i) x[i % 2][i / 2] = at(given.x[i / 2], i % 2);
    float y[2] = {};
    float grads[2][kStreams];
    std::uint32_t words[kStreams];
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      float x_new[2];
      float sum[4];  // Its two halves are added in the end, so each begins with some terms.
      HF_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        x_new[odd] = kPost ? mixed(j, post_gradient_.weights[0], &post_gradient_.weights[1][0],
                                   at(given.h, odd), x[odd])
                           : x[odd][j];
        sum[odd] = fmaf(x_factor_, x_new[odd], at(later[j], odd));
        sum[2 + odd] = C::kNorm ? 0 : gate_[j] * at(given.grad_y, odd);
        y[odd] = fmaf(gate_[j], x_new[odd], y[odd]);
      }
      fn.add_product(sum, dots_, pair, j);
      grads[0][j] = split_dot(sum, 0);
      grads[1][j] = split_dot(sum, 1);
      words[j] = kPost ? gpu::pack<T>(x_new[0], x_new[1]) : given.x[j];
    }
    grad_fn.add(pair, words);
    if constexpr (C::kNorm) add_collapse_gradient(grads, norm.undo(pair, given.grad_y, y, pull_));

    const auto source_gradient = [&](int s, float first, float second) {
      const float even = post_gradient_.column(s, first, grads[0]);
      return gpu::pack<T>(even, post_gradient_.column(s, second, grads[1]));
    };
    if constexpr (kPost) word(kHRow, pair) = source_gradient(0, at(given.h, 0), at(given.h, 1));
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      words[i] =
          kPost ? source_gradient(1 + i, x[0][i], x[1][i]) : gpu::pack<T>(grads[0][i], grads[1][i]);
    }
    ptx::stmatrix(streams_address(pair), words);
  }

  HF_DEVICE void add_collapse_gradient(float (&grads)[2][kStreams], float2 grad_y) const {
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      grads[0][j] = fmaf(gate_[j], grad_y.x, grads[0][j]);
      grads[1][j] = fmaf(gate_[j], grad_y.y, grads[1][j]);
    }
  }

  // Lane t gets the chunk's part of the gradients of row t of `comb` and of entry t of `post`.
  HF_DEVICE void write_post_sums() const {
    const auto& sums = post_gradient_.grad_weights;
    float row[kStreams];
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      const float column[kStreams] = {sums[1][j], sums[2][j], sums[3][j], sums[4][j]};
      row[j] = gpu::quad_reduce_scatter(column);
    }
    const float of_post = gpu::quad_reduce_scatter(sums[0]);
    __syncwarp();
    const int lane = gpu::unhoisted_lane_index();
    const auto unit = [&](int number) {
      return later_.unit(number, lane / 4, first_unit_ + lane % 4);
    };
    *reinterpret_cast<float4*>(unit(0)) = {row[0], row[1], row[2], row[3]};
    *reinterpret_cast<float*>(unit(1)) = of_post;
  }

  typename C::Inputs& inputs_;
  typename C::Later& later_;
  int first_unit_;
  std::uint32_t first_word_;  // The address of the lane's first pair.
  RowParts dots_;
  float gate_[kStreams];
  float x_factor_, pull_;
  PostGradient<kStreams, float> post_gradient_;
};

template <class C>
HF_DEVICE void consume(const Block<C>& block, int warp) {
  SharedStorage<C>& shared = block.shared;
  const PreParams& pre = block.params.backward.forward;
  const int chunk_start = block.column_tile * kBackwardColumns + warp * kChunkColumns;
  shared.fn[warp].load(pre, chunk_start);

  HF_NO_UNROLL
  for (int tile = 0; block.has_tile(tile);) {
    FnGradient<typename C::T> grad_fn;
    HF_NO_UNROLL
    do {
      const int stage = C::stage_index(tile);
      shared.loaded[stage].wait(C::phase(tile));
      if constexpr (C::kPost) shared.later_loaded[tile & 1].wait(tile >> 1);
      shared.gated.wait(tile);
      Chunk<C> chunk(shared.inputs[stage][warp / 2],
                     shared.later[C::kPost ? tile & 1 : 0][warp / 2], warp % 2 * kPairs,
                     shared.coefficients);
      shared.taken.arrive_for_warp();
      ChunkOfNorm<typename C::T> norm(shared.norm_weights + warp * kPairs / 2);
      chunk.run(shared.fn[warp], grad_fn, norm);
      shared.consumed[stage].arrive_for_warp();
      if constexpr (C::kNorm) {
        const auto width = static_cast<int>(pre.width);
        norm.add_to(block.params.norm_parts + (block.token_split * width + chunk_start),
                    width - chunk_start, tile == 0);
      }
      ++tile;
    } while (tile % kMaxChainTiles != 0 && block.has_tile(tile));
    if (float* part = fn_part(block.params, block.token_split))
      grad_fn.store(pre, chunk_start, part, tile > kMaxChainTiles);
  }
}

}  // namespace hyperfuse::mhc::sm90::backward
