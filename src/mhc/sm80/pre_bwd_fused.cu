// The gradients of four bf16 streams and of `fn` in one pass. With kPost, `post`'s backward too.
//
// A block has one column tile and one split of the tokens, which it takes 8 at a time. Each warp
// has one chunk of the column tile, in which lane 4 g + t has columns 8 t to 8 t + 7 of token g.
// Both GEMMs with the tokens' `dots` use that layout directly.
#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "gpu/sum_parts.hpp"
#include "mhc/gpu/columns.cuh"
#include "mhc/sm80/pre.hpp"
#include "mhc/sm80/pre_bwd_fused_loads.cuh"

namespace hyperfuse::mhc::sm80::fused {
namespace {

constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
constexpr int kPairs = kLaneColumns / 2;
constexpr int kBlocksPerMultiprocessor = 2;
// Tensor cores truncate their sums, so a longer split would be biased.
constexpr int kMaxSplitTokens = 1024;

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
  HF_DEVICE void load(const PreParams& pre, std::int64_t chunk_start) {
#pragma unroll 4
    for (int i = 0; i < kPairs * kStreams; ++i) {
      const std::int64_t column = weight_column(chunk_start, i % kPairs);
      const auto weight = [&](int row) {
        const std::int64_t at = (row * kStreams + i / kPairs) * pre.width + column;
        return row < pre.rows() && column < pre.width ? pre.fn.as<float>()[at] : 0.0F;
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
    even = split_dot(sum, 0);
    odd = split_dot(sum, 1);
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
      dots_[rows] = {ptx::movmatrix(dots[rows].high), ptx::movmatrix(dots[rows].low)};
  }

  // A has two streams' columns by the tokens twice, once for each part of `dots`.
  HF_DEVICE void add(int pair, const std::uint32_t (&x)[kStreams]) {
    HF_UNROLL
    for (int i = 0; i < kStreams; i += 2) {
      const std::uint32_t first = ptx::movmatrix(x[i]);
      const std::uint32_t second = ptx::movmatrix(x[i + 1]);
      HF_UNROLL
      for (int rows = 0; rows < kRowTiles; ++rows) {
        ptx::mma_bf16(sums_[pair][i / 2][rows], {first, second, first, second}, dots_[rows].high,
                      dots_[rows].low);
      }
    }
  }

  HF_DEVICE void store(const PreParams& pre, std::int64_t chunk_start, float* part) const {
    HF_UNROLL
    for (int i = 0; i < kStreams * kRowTiles * 2 * kPairs; ++i) {
      const int pair = i % kPairs;
      const int odd = i / kPairs % 2;
      const int rows = i / kPairs / 2 % kRowTiles;
      const int stream = i / kPairs / 2 / kRowTiles;
      const int row = rows * kRowsPerTile + 2 * lane_t() + odd;
      const std::int64_t column = weight_column(chunk_start, pair);
      if (row < pre.rows() && column < pre.width) {
        part[(row * kStreams + stream) * pre.width + column] =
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
        x_(&loaded.rows[kXRows][column], kTileColumns),
        x_factor_(loaded.token_grads.x_factor) {
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      const auto two = gpu::load<2>(&loaded.token_grads.dots[rows * kRowsPerTile + 2 * lane_t()]);
      dots_[rows] = gpu::split(two[0], two[1]);
    }
    gpu::load_floats<4>(gate_, loaded.token_grads.gate);
    if constexpr (kPost) {
      h_ = gpu::load<kLaneColumns>(&loaded.rows[kHRow][column]);
      HF_UNROLL
      for (int s = 0; s <= kStreams; ++s)
        gpu::load_floats<4>(post_gradient_.weights[s], loaded.post_weights + s * kStreams);
    }
  }

  // Turns x and h into their gradients.
  HF_DEVICE void run(const ChunkOfFn& fn, FnGradient& grad_fn) {
    grad_fn.begin_tile(dots_);
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      // Never taken, since Launch's grids are 1-D. The branch is a scheduling barrier: without it
      // ptxas 13.0 interleaves the iterations and spills.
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
          x_new[odd] = kPost ? mixed(j, post_gradient_.weights[0], &post_gradient_.weights[1][0],
                                     h_[c], sources[odd])
                             : sources[odd][j];
          grads[odd][j] = fmaf(gate_[j], grad_y[odd], fmaf(x_factor_, x_new[odd], later[odd]));
        }
        fn.add_product(grads[0][j], grads[1][j], dots_, pair, j);
        rounded_x_new[j] = kPost ? gpu::pack<T>(x_new[0], x_new[1]) : x_.streams[j].words[pair];
      }
      grad_fn.add(pair, rounded_x_new);

      const auto source_gradient = [&](int s, float first, float second) {
        const float even = post_gradient_.column(s, first, grads[0]);
        return gpu::pack<T>(even, post_gradient_.column(s, second, grads[1]));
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
    const PreParams& pre = params.backward.forward;
    const bool exists = token < pre.tokens && column < pre.width;
    if constexpr (kPost)
      gpu::store_if(exists, params.previous.grad_h.as<T>() + token * pre.width + column, h_);
    T* grad_x = (kPost ? params.previous.grad_x : params.backward.grad_x).template as<T>() +
                token * kStreams * pre.width + column;
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) gpu::store_if(exists, grad_x + i * pre.width, x_.streams[i]);
  }

  // The chunk's part of the gradients of `post` and `comb`. Lane t writes their column t.
  HF_DEVICE void write_post_sums(float (&sums)[kPostWeights]) const {
    HF_UNROLL
    for (int s = 0; s <= kStreams; ++s) {
      sums[s * kStreams + lane_t()] = gpu::quad_reduce_scatter(post_gradient_.grad_weights[s]);
    }
  }

 private:
  // Reads from shared memory the rows that do not fit in registers.
  HF_DEVICE gpu::Vector<T, 2> read_pair(int row, int pair) const {
    return gpu::load<2>(first_row_ + row * kTileColumns + 2 * pair);
  }

  const T* first_row_;
  Streams x_;
  LaneChunk<T> h_{};
  RowParts dots_;
  float gate_[kStreams];
  float x_factor_;
  PostGradient<kStreams, float> post_gradient_;
};

template <bool kPost>
struct SharedStorage {
  static constexpr int kStages = kPost ? 2 : 3;

  ChunkOfFn fn[kWarps];
  LoadedToken<kPost> tiles[kStages][kTokensPerTile];
  alignas(kAlignment) float post_sums[kWarps][kTokensPerTile][kPostWeights];
};

HF_DEVICE void store_post_part(const Params& params, const float* post_sums,
                               std::int64_t first_token, int column_tile) {
  constexpr int kQuads = kPostWeights / 4;
  const unsigned thread = threadIdx.x;
  const std::int64_t token = first_token + thread / kQuads;
  if (thread >= kTokensPerTile * kQuads || token >= params.backward.forward.tokens) return;
  reinterpret_cast<float4*>(
      params.post_parts)[(token * params.column_tiles + column_tile) * kQuads + thread % kQuads] =
      gpu::add_in_order<kWarps>(reinterpret_cast<const float4*>(post_sums) + thread, kWarps,
                                kTokensPerTile * kQuads);
}

template <bool kPost>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    fused_backward_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(SharedStorage<kPost>) <= gpu::kPortableSharedBytes);
  constexpr int kStages = SharedStorage<kPost>::kStages;
  extern __shared__ __align__(kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<kPost>*>(memory);
  const PreParams& pre = params.backward.forward;
  const int warp = gpu::warp_index();
  const int column_tile = static_cast<int>(blockIdx.x % params.column_tiles);
  const std::int64_t token_split = blockIdx.x / params.column_tiles;
  const std::int64_t first_column = std::int64_t{column_tile} * kTileColumns;
  const int stride = static_cast<int>(gridDim.x / params.column_tiles) * kTokensPerTile;
  // Iterate from the last token, which the previous pass left in L2.
  std::int64_t first = (ceil_div(pre.tokens, kTokensPerTile) - 1 - token_split) * kTokensPerTile;
  ptx::pdl_wait_and_trigger();
  HF_NO_UNROLL
  for (int stage = 0; stage < kStages; ++stage)
    start_loading(params, shared.tiles[stage], first - stage * stride, first_column);
  shared.fn[warp].load(pre, first_column + warp * kChunkColumns);

  FnGradient grad_fn;
  HF_NO_UNROLL
  for (int iteration = 0; first >= 0; ++iteration, first -= stride) {
    auto& tile = shared.tiles[iteration % kStages];
    ptx::cp_async_wait<kStages - 1>();
    __syncthreads();
    const int column = warp * kChunkColumns + lane_t() * kLaneColumns;
    Token<kPost> token(tile[lane_g()], column);
    token.run(shared.fn[warp], grad_fn);
    token.store(params, first + lane_g(), first_column + column);
    if constexpr (kPost) token.write_post_sums(shared.post_sums[warp][lane_g()]);
    __syncthreads();
    start_loading(params, tile, first - kStages * stride, first_column);
    if constexpr (kPost) store_post_part(params, shared.post_sums[0][0], first, column_tile);
  }
  ptx::cp_async_wait<0>();
  if (params.fn_parts == nullptr) return;
  grad_fn.store(pre, first_column + warp * kChunkColumns,
                params.fn_parts + token_split * pre.rows() * kStreams * pre.width);
}

auto kernel_of(bool fuses_post) {
  return fuses_post ? fused_backward_kernel<true> : fused_backward_kernel<false>;
}

gpu::Launch launch_of(bool fuses_post, std::int64_t blocks) {
  const int bytes = fuses_post ? sizeof(SharedStorage<true>) : sizeof(SharedStorage<false>);
  return {.blocks = blocks, .threads = kThreads, .shared_bytes = bytes};
}

// Cached, since the occupancy query is slow. Most GPUs have less shared memory than Hopper.
int blocks_per_wave(bool fuses_post, Device device) {
  static std::vector<std::array<std::atomic<int>, 2>> known(gpu::devices().size());
  std::atomic<int>& blocks = known[device.index][fuses_post ? 1 : 0];
  if (blocks == 0) {
    const gpu::DeviceGuard guard(device);
    blocks = std::max(launch_of(fuses_post, 1).resident_blocks(kernel_of(fuses_post)), 1) *
             gpu::multiprocessors(device);
  }
  return blocks;
}

// Rounded up to fill whole waves of blocks.
std::int64_t count_token_splits(std::int64_t tokens, int column_tiles, int wave) {
  const std::int64_t least = ceil_div(tokens, kMaxSplitTokens);
  return std::min(round_up(least * column_tiles, wave) / column_tiles,
                  ceil_div(tokens, 4 * kTokensPerTile));
}

}  // namespace

void run(const PreBackwardParams& backward, const PostBackwardParams* previous,
         InputPtr coefficient_grads, Call& call) {
  const PreParams& pre = backward.forward;
  const bool fuses_post = previous != nullptr;
  const auto column_tiles = static_cast<int>(ceil_div(pre.width, kTileColumns));
  const std::int64_t token_splits =
      count_token_splits(pre.tokens, column_tiles, blocks_per_wave(fuses_post, call.device()));
  const gpu::PartialSums fn_parts(backward.grad_fn, 1, token_splits,
                                  pre.rows() * kStreams * pre.width, call);
  const Params params{
      .backward = backward,
      .previous = fuses_post ? *previous : PostBackwardParams{},
      .coefficient_grads = coefficient_grads.as<TokenGrads>(),
      .fn_parts = fn_parts.values(),
      .post_parts = call.scratch<float>(fuses_post ? pre.tokens * column_tiles * kPostWeights : 0),
      .column_tiles = column_tiles};
  launch_of(fuses_post, column_tiles * token_splits).enqueue(call, kernel_of(fuses_post), params);
  if (fuses_post) {
    gpu::sum_parts({params.post_parts, pre.tokens, column_tiles, kPostWeights},
                   {previous->grad_post, 0, kStreams},
                   {previous->grad_comb, kStreams, kStreams * kStreams}, call);
  }
  fn_parts.sum(call);
}

}  // namespace hyperfuse::mhc::sm80::fused
