// The gradients of four bf16 streams and of `fn`, and with kPost the way on through `post`, in one
// pass.
//
// A block owns a band of columns, and a share of the tiles of 8 tokens. Each warp keeps to one
// chunk of the band, where lane 4 g + t has token g's columns 8 t to 8 t + 7. Both products with
// the tokens' `dots` run on the tensor cores in just that layout.
#include <algorithm>

#include "gpu/sum_parts.hpp"
#include "mhc/gpu/columns.cuh"
#include "mhc/sm80/pre.hpp"
#include "mhc/sm80/pre_bwd_fused_loads.cuh"

namespace hyperfuse::mhc::cuda::bands {
namespace {

constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
constexpr int kPairs = kLaneColumns / 2;
constexpr int kBlocksPerMultiprocessor = 2;
// Tensor cores truncate their sums, which over more tokens would add up to a bias.
constexpr int kMaxShareTokens = 1024;

using Streams = StreamVectors<kStreams, T, kLaneColumns>;
// Lane 4 g + t has rows 2 t and 2 t + 1 of each tile of rows.
using RowParts = gpu::BFloat16Parts[kRowTiles];

HF_DEVICE int lane_g() { return gpu::lane_index() / 4; }
HF_DEVICE int lane_t() { return gpu::lane_index() % 4; }

// In `fn` and its gradient, lane 4 g + t has one column for each pair p: the (g % 2)th of pair p of
// the lanes with t = g / 2.
HF_DEVICE std::int64_t weight_column(std::int64_t chunk_start, int pair) {
  return chunk_start + lane_g() / 2 * kLaneColumns + 2 * pair + lane_g() % 2;
}

// A warp's chunk of `fn`, in shared memory.
class ChunkOfFn {
 public:
  HF_DEVICE void load(const Step& step, std::int64_t chunk_start) {
#pragma unroll 4
    for (int i = 0; i < kPairs * kStreams; ++i) {
      const std::int64_t column = weight_column(chunk_start, i % kPairs);
      const auto weight = [&](int row) {
        const std::int64_t at = (row * kStreams + i / kPairs) * step.width + column;
        return row < step.rows() && column < step.width ? step.fn.as<float>()[at] : 0.0F;
      };
      HF_UNROLL
      for (int rows = 0; rows < kRowTiles; ++rows) {
        const int row = rows * kRowsPerTile + 2 * lane_t();
        parts_[i % kPairs][i / kPairs][rows][gpu::lane_index()] =
            gpu::split(weight(row), weight(row + 1));
      }
    }
  }

  // Adds dots . fn to a pair of columns of a stream. Rows 0 to 7 of A are the high parts of `dots`
  // and rows 8 to 15 the low parts, and B has 8 rows of `fn`, high then low.
  HF_DEVICE void add_product(float& even, float& odd, const RowParts& dots, int pair,
                             int stream) const {
    float sum[4] = {even, odd};
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      const auto [high, low] = dots[rows];
      const gpu::BFloat16Parts b = parts_[pair][stream][rows][gpu::lane_index()];
      ptx::mma_bf16(sum, {high, low, high, low}, b.high, b.low);
    }
    even = slice_dot(sum, 0);
    odd = slice_dot(sum, 1);
  }

 private:
  gpu::BFloat16Parts parts_[kPairs][kStreams][kRowTiles][gpu::kWarpSize];
};

// A warp's chunk of the sum over tokens of dots (x) x, in registers.
class FnGradient {
 public:
  HF_DEVICE void begin_tile(const RowParts& dots) {
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows)
      dots_[rows] = {ptx::transposed(dots[rows].high), ptx::transposed(dots[rows].low)};
  }

  // A has two streams' columns by the tokens twice, once for each part of `dots`.
  HF_DEVICE void add(int pair, const std::uint32_t (&x)[kStreams]) {
    HF_UNROLL
    for (int i = 0; i < kStreams; i += 2) {
      const std::uint32_t first = ptx::transposed(x[i]);
      const std::uint32_t second = ptx::transposed(x[i + 1]);
      HF_UNROLL
      for (int rows = 0; rows < kRowTiles; ++rows) {
        ptx::mma_bf16(sums_[pair][i / 2][rows], {first, second, first, second}, dots_[rows].high,
                      dots_[rows].low);
      }
    }
  }

  HF_DEVICE void store(const Step& step, std::int64_t chunk_start, float* part) const {
    HF_UNROLL
    for (int i = 0; i < kStreams * kRowTiles * 2 * kPairs; ++i) {
      const int pair = i % kPairs;
      const int odd = i / kPairs % 2;
      const int rows = i / kPairs / 2 % kRowTiles;
      const int stream = i / kPairs / 2 / kRowTiles;
      const int row = rows * kRowsPerTile + 2 * lane_t() + odd;
      const std::int64_t column = weight_column(chunk_start, pair);
      if (row < step.rows() && column < step.width) {
        part[(row * kStreams + stream) * step.width + column] =
            sums_[pair][stream / 2][rows][stream % 2 * 2 + odd];
      }
    }
  }

 private:
  RowParts dots_;  // Here lane 4 g + t has row g, for tokens 2 t and 2 t + 1.
  float sums_[kPairs][kStreams / 2][kRowTiles][4] = {};
};

// A lane's 8 columns of its token.
template <bool kPost>
class Token {
 public:
  HF_DEVICE Token(const LoadedToken<kPost>& loaded, int column)
      : first_row_(&loaded.rows[0][column]),
        x_(&loaded.rows[kXRows][column], kBandColumns),
        x_factor_(loaded.adjoint.x_factor) {
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      const auto two = gpu::load<2>(&loaded.adjoint.dots[rows * kRowsPerTile + 2 * lane_t()]);
      dots_[rows] = gpu::split(two[0], two[1]);
    }
    gpu::load_floats<4>(gate_, loaded.adjoint.gate);
    if constexpr (kPost) {
      h_ = gpu::load<kLaneColumns>(&loaded.rows[kHRow][column]);
      HF_UNROLL
      for (int s = 0; s <= kStreams; ++s)
        gpu::load_floats<4>(mix_.weights[s], loaded.mix_weights + s * kStreams);
    }
  }

  // Turns x and h into their gradients.
  HF_DEVICE void run(const ChunkOfFn& fn, FnGradient& grad_fn) {
    grad_fn.begin_tile(dots_);
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      // Never so. Without a branch ptxas mingles the pairs, and runs out of registers.
      if (gridDim.y == pair + 2U) continue;
      float sources[2][kStreams];
      float grads[2][kStreams];
      std::uint32_t rounded_x_new[kStreams];
      const auto grad_y = read_pair(kGradYRow, pair);
      x_.read_column(2 * pair, sources[0]);
      x_.read_column(2 * pair + 1, sources[1]);
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        const auto later = kPost ? read_pair(kLaterRows + j, pair) : gpu::Vector<T, 2>{};
        float x_new[2];
        HF_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const int c = 2 * pair + odd;
          x_new[odd] = kPost ? mixed(j, mix_.weights[0], &mix_.weights[1][0], h_[c], sources[odd])
                             : sources[odd][j];
          grads[odd][j] = fmaf(gate_[j], grad_y[odd], fmaf(x_factor_, x_new[odd], later[odd]));
        }
        fn.add_product(grads[0][j], grads[1][j], dots_, pair, j);
        rounded_x_new[j] = kPost ? gpu::pack<T>(x_new[0], x_new[1]) : x_.streams[j].words[pair];
      }
      grad_fn.add(pair, rounded_x_new);

      const auto source_gradient = [&](int s, float first, float second) {
        const float even = mix_.column(s, first, grads[0]);
        return gpu::pack<T>(even, mix_.column(s, second, grads[1]));
      };
      if constexpr (kPost) h_.words[pair] = source_gradient(0, h_[2 * pair], h_[2 * pair + 1]);
      HF_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        x_.streams[i].words[pair] = kPost ? source_gradient(1 + i, sources[0][i], sources[1][i])
                                          : gpu::pack<T>(grads[0][i], grads[1][i]);
      }
    }
  }

  HF_DEVICE void store(const Params& params, std::int64_t token, std::int64_t column) const {
    const Step& step = params.backward.step;
    const bool exists = token < step.tokens && column < step.width;
    if constexpr (kPost)
      gpu::store_if(exists, params.previous.grad_h.as<T>() + token * step.width + column, h_);
    T* grad_x = (kPost ? params.previous.grad_x : params.backward.grad_x).template as<T>() +
                token * kStreams * step.width + column;
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i)
      gpu::store_if(exists, grad_x + i * step.width, x_.streams[i]);
  }

  // The chunk's part of the gradients of `post` and `comb`. Lane t writes their column t.
  HF_DEVICE void write_mix_sums(float (&sums)[kMixWeights]) const {
    HF_UNROLL
    for (int s = 0; s <= kStreams; ++s) {
      sums[s * kStreams + lane_t()] = gpu::total_of_own_place(mix_.grad_weights[s]);
    }
  }

 private:
  // For the rows that there are no registers to hold whole.
  HF_DEVICE gpu::Vector<T, 2> read_pair(int row, int pair) const {
    return gpu::load<2>(first_row_ + row * kBandColumns + 2 * pair);
  }

  const T* first_row_;
  Streams x_;
  LaneChunk<T> h_{};
  RowParts dots_;
  float gate_[kStreams];
  float x_factor_;
  MixGradient<kStreams, float> mix_;
};

template <bool kPost>
struct Shared {
  static constexpr int kStages = kPost ? 2 : 3;

  ChunkOfFn fn[kWarps];
  LoadedToken<kPost> tiles[kStages][kTokensPerTile];
  alignas(kAlignment) float mix_sums[kWarps][kTokensPerTile][kMixWeights];
};

HF_DEVICE void store_mix_part(const Params& params, const float* mix_sums, std::int64_t first_token,
                              int band) {
  constexpr int kQuads = kMixWeights / 4;
  const unsigned thread = threadIdx.x;
  const std::int64_t token = first_token + thread / kQuads;
  if (thread >= kTokensPerTile * kQuads || token >= params.backward.step.tokens) return;
  reinterpret_cast<float4*>(
      params.mix_parts)[(token * params.bands + band) * kQuads + thread % kQuads] =
      gpu::add_in_order<kWarps>(reinterpret_cast<const float4*>(mix_sums) + thread, kWarps,
                                kTokensPerTile * kQuads);
}

template <bool kPost>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    bands_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<kPost>) <= gpu::kPortableSharedBytes);
  constexpr int kStages = Shared<kPost>::kStages;
  extern __shared__ __align__(kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kPost>*>(memory);
  const Step& step = params.backward.step;
  const int warp = gpu::warp_index();
  const int band = static_cast<int>(blockIdx.x % params.bands);
  const std::int64_t share = blockIdx.x / params.bands;
  const std::int64_t band_start = std::int64_t{band} * kBandColumns;
  const int stride = static_cast<int>(gridDim.x / params.bands) * kTokensPerTile;
  // Backwards, since the gate's pass has left the last tokens in L2.
  std::int64_t first = (ceil_div(step.tokens, kTokensPerTile) - 1 - share) * kTokensPerTile;
  gpu::await_previous_kernel();
  HF_NO_UNROLL
  for (int slot = 0; slot < kStages; ++slot)
    start_loading(params, shared.tiles[slot], first - slot * stride, band_start);
  shared.fn[warp].load(step, band_start + warp * kChunkColumns);

  FnGradient grad_fn;
  HF_NO_UNROLL
  for (int turn = 0; first >= 0; ++turn, first -= stride) {
    auto& tile = shared.tiles[turn % kStages];
    ptx::wait_copies<kStages - 1>();
    __syncthreads();
    const int column = warp * kChunkColumns + lane_t() * kLaneColumns;
    Token<kPost> token(tile[lane_g()], column);
    token.run(shared.fn[warp], grad_fn);
    token.store(params, first + lane_g(), band_start + column);
    if constexpr (kPost) token.write_mix_sums(shared.mix_sums[warp][lane_g()]);
    __syncthreads();
    start_loading(params, tile, first - kStages * stride, band_start);
    if constexpr (kPost) store_mix_part(params, shared.mix_sums[0][0], first, band);
  }
  ptx::wait_copies<0>();
  if (params.fn_parts == nullptr) return;
  grad_fn.store(step, band_start + warp * kChunkColumns,
                params.fn_parts + share * step.rows() * kStreams * step.width);
}

// As many as fill whole waves of blocks.
std::int64_t count_shares(std::int64_t tokens, int bands, Device device) {
  const std::int64_t least = ceil_div(tokens, kMaxShareTokens);
  const int wave = kBlocksPerMultiprocessor * gpu::multiprocessors(device);
  return std::min(round_up(least * bands, wave) / bands, ceil_div(tokens, 4 * kTokensPerTile));
}

}  // namespace

void run(const StepBackward& backward, const MixBackward* previous, In adjoints, Call& call) {
  const Step& step = backward.step;
  const bool mixes = previous != nullptr;
  const auto bands = static_cast<int>(ceil_div(step.width, kBandColumns));
  const std::int64_t shares = count_shares(step.tokens, bands, call.device());
  const gpu::PartialSums fn_parts(backward.grad_fn, 1, shares, step.rows() * kStreams * step.width,
                                  call);
  const Params params{
      .backward = backward,
      .previous = mixes ? *previous : MixBackward{},
      .adjoints = adjoints.as<TokenAdjoint>(),
      .fn_parts = fn_parts.values(),
      .mix_parts = call.scratch<float>(mixes ? step.tokens * bands * kMixWeights : 0),
      .bands = bands};
  const int bytes = mixes ? sizeof(Shared<true>) : sizeof(Shared<false>);
  gpu::Launch{.blocks = bands * shares, .threads = kThreads, .shared_bytes = bytes}.enqueue(
      call, mixes ? bands_kernel<true> : bands_kernel<false>, params);
  if (mixes) {
    gpu::sum_parts({params.mix_parts, step.tokens, bands, kMixWeights},
                   {previous->grad_post, 0, kStreams},
                   {previous->grad_comb, kStreams, kStreams * kStreams}, call);
  }
  fn_parts.sum(call);
}

}  // namespace hyperfuse::mhc::cuda::bands
