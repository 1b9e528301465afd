// The gradients of 16-bit streams and of `fn` in one pass. With kPost, `post`'s backward too.
//
// A block has one column tile and one split of the tokens, which it takes 8 at a time. Each warp
// has one chunk of the column tile, in which lane 4 g + t has columns 8 t to 8 t + 7 of token g.
// Both GEMMs with the tokens' `dots` use that layout directly.
#include <algorithm>
#include <atomic>
#include <vector>

#include "gpu/sum_parts.hpp"
#include "mhc/sm80/pre.hpp"
#include "mhc/sm80/pre_bwd_fused_gemms.cuh"
#include "mhc/sm80/pre_bwd_fused_loads.cuh"

namespace hyperfuse::mhc::sm80::fused {
namespace {

// Tensor cores truncate their sums, so a longer split would be biased.
constexpr int kMaxSplitTokens = 1024;

// A lane's 8 columns of its token.
template <class C>
class Token {
  using T = typename C::T;
  static constexpr int kStreams = C::kStreams;
  static constexpr bool kPost = C::kPost;

 public:
  HF_DEVICE Token(const LoadedToken<C>& loaded, int column)
      : first_row_(&loaded.rows[0][column]),
        x_(&loaded.rows[0][column], kTileColumns),
        x_factor_(loaded.token_grads.x_factor) {
    HF_UNROLL
    for (int rows = 0; rows < C::kRowTiles; ++rows) {
      const auto two = gpu::load<2>(&loaded.token_grads.dots[rows * kRowsPerTile + 2 * lane_t()]);
      dots_[rows] = gpu::split(two[0], two[1]);
    }
    gpu::load_floats<kStreams>(gate_, loaded.token_grads.gate);
    if constexpr (kPost) {
      h_ = gpu::load<kLaneColumns>(&loaded.rows[C::kHRow][column]);
      HF_UNROLL
      for (int s = 0; s <= kStreams; ++s)
        gpu::load_floats<kStreams>(post_gradient_.weights[s], loaded.post_weights[s]);
    }
  }

  // Turns x and h into their gradients.
  HF_DEVICE void run(const ChunkOfFn<C>& fn, FnGradient<C>& grad_fn) {
    grad_fn.begin_tile(dots_);
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      // Never taken, since Launch's grids are 1-D. The branch is a scheduling barrier: without it
      // ptxas 13.0 interleaves the iterations and spills.
      if (gridDim.y == pair + 2U) continue;
      float sources[2][kStreams];
      float grads[2][kStreams];
      std::uint32_t rounded_x_new[kStreams];
      const auto grad_y = read_pair(C::kGradYRow, pair);
      x_.read_column(2 * pair, sources[0]);
      x_.read_column(2 * pair + 1, sources[1]);
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        const auto later = kPost ? read_pair(C::kLaterRows + j, pair) : gpu::Vector<T, 2>{};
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

  // The chunk's part of the gradients of `post` and `comb`. Lane t writes entry t of every four.
  HF_DEVICE void write_post_sums(float (&sums)[C::kPostWeights]) const {
    float own[C::kPostWeights] = {};
    HF_UNROLL
    for (int i = 0; i < (kStreams + 1) * kStreams; ++i)
      own[i] = post_gradient_.grad_weights[i / kStreams][i % kStreams];
    HF_UNROLL
    for (int i = 0; i < C::kPostWeights; i += 4)
      sums[i + lane_t()] = gpu::quad_reduce_scatter(own + i);
  }

 private:
  // Reads from shared memory the rows that do not fit in registers.
  HF_DEVICE gpu::Vector<T, 2> read_pair(int row, int pair) const {
    return gpu::load<2>(first_row_ + row * kTileColumns + 2 * pair);
  }

  const T* first_row_;
  StreamVectors<kStreams, T, kLaneColumns> x_;
  LaneChunk<T> h_{};
  RowParts<C> dots_;
  float gate_[kStreams];
  float x_factor_;
  PostGradient<kStreams, float> post_gradient_;
};

template <class C>
struct SharedStorage {
  ChunkOfFn<C> fn[kWarps];
  LoadedToken<C> tiles[C::kStages][kTokensPerTile];
  alignas(kAlignment) float post_sums[kWarps][kTokensPerTile][C::kPostWeights];
};

template <class C>
HF_DEVICE void store_post_part(const Params& params, const float* post_sums,
                               std::int64_t first_token, int column_tile) {
  constexpr int kQuads = C::kPostWeights / 4;
  const unsigned thread = threadIdx.x;
  const std::int64_t token = first_token + thread / kQuads;
  if (thread >= kTokensPerTile * kQuads || token >= params.backward.forward.tokens) return;
  reinterpret_cast<float4*>(
      params.post_parts)[(token * params.column_tiles + column_tile) * kQuads + thread % kQuads] =
      gpu::add_in_order<kWarps>(reinterpret_cast<const float4*>(post_sums) + thread, kWarps,
                                kTokensPerTile * kQuads);
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerMultiprocessor)
    fused_backward_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(SharedStorage<C>) <= gpu::kPortableSharedBytes);
  extern __shared__ __align__(kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(memory);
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
  for (int stage = 0; stage < C::kStages; ++stage)
    start_loading(params, shared.tiles[stage], first - stage * stride, first_column);
  shared.fn[warp].load(pre, first_column + warp * kChunkColumns);

  FnGradient<C> grad_fn;
  HF_NO_UNROLL
  for (int iteration = 0; first >= 0; ++iteration, first -= stride) {
    auto& tile = shared.tiles[iteration % C::kStages];
    ptx::cp_async_wait<C::kStages - 1>();
    __syncthreads();
    const int column = warp * kChunkColumns + lane_t() * kLaneColumns;
    Token<C> token(tile[lane_g()], column);
    token.run(shared.fn[warp], grad_fn);
    token.store(params, first + lane_g(), first_column + column);
    if constexpr (C::kPost) token.write_post_sums(shared.post_sums[warp][lane_g()]);
    __syncthreads();
    start_loading(params, tile, first - C::kStages * stride, first_column);
    if constexpr (C::kPost) store_post_part<C>(params, shared.post_sums[0][0], first, column_tile);
  }
  ptx::cp_async_wait<0>();
  if (params.fn_parts == nullptr) return;
  grad_fn.store(pre, first_column + warp * kChunkColumns,
                params.fn_parts + token_split * pre.rows() * C::kStreams * pre.width);
}

template <class C>
gpu::Launch launch_of(std::int64_t blocks) {
  return {.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(SharedStorage<C>)};
}

// Cached, since the occupancy query is slow. Most GPUs have less shared memory than Hopper.
template <class C>
int blocks_per_wave(Device device) {
  static std::vector<std::atomic<int>> known(gpu::devices().size());
  std::atomic<int>& blocks = known[device.index];
  if (blocks == 0) {
    const gpu::DeviceGuard guard(device);
    blocks = std::max(launch_of<C>(1).resident_blocks(fused_backward_kernel<C>), 1) *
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

template <class C>
void enqueue(Params params, gpu::PendingSums& sums, Call& call) {
  const PreParams& pre = params.backward.forward;
  const std::int64_t token_splits =
      count_token_splits(pre.tokens, params.column_tiles, blocks_per_wave<C>(call.device()));
  const gpu::PartialSums fn_parts(params.backward.grad_fn, 1, token_splits,
                                  pre.rows() * C::kStreams * pre.width, call);
  params.fn_parts = fn_parts.values();
  params.post_parts =
      call.scratch<float>(C::kPost ? pre.tokens * params.column_tiles * C::kPostWeights : 0);
  launch_of<C>(params.column_tiles * token_splits).enqueue(call, fused_backward_kernel<C>, params);
  fn_parts.add_to(sums);
  if constexpr (C::kPost) {
    const PostBackwardParams& previous = params.previous;
    sums.add(
        {params.post_parts, pre.tokens, params.column_tiles, C::kPostWeights},
        {previous.grad_post, 0, C::kStreams},
        {previous.grad_comb, C::kStreams, previous.forward.comb ? C::kStreams * C::kStreams : 0});
  }
}

}  // namespace

void run(const PreBackwardParams& backward, const PostBackwardParams* previous,
         InputPtr coefficient_grads, gpu::PendingSums& sums, Call& call) {
  const PreParams& pre = backward.forward;
  const Params params{.backward = backward,
                      .previous = previous == nullptr ? PostBackwardParams{} : *previous,
                      .coefficient_grads = coefficient_grads.as<TokenGrads>(),
                      .fn_parts = nullptr,
                      .post_parts = nullptr,
                      .column_tiles = static_cast<int>(ceil_div(pre.width, kTileColumns))};
  gpu::with_16_bit_type(pre.dtype, [&]<class T>() {
    with_fused_streams(pre.streams, [&]<int N>() {
      if (previous != nullptr) return enqueue<Config<T, N, true>>(params, sums, call);
      enqueue<Config<T, N, false>>(params, sums, call);
    });
  });
}

}  // namespace hyperfuse::mhc::sm80::fused
