// The gradient of four bf16 streams, and with kPost its way on through `post`, in one pass.
//
// A block keeps a band of columns of `fn` in shared memory. Each warp takes tiles of 8 tokens
// across the band, 32 columns at a time, and lane 4 g + t has token g's columns 8 t to 8 t + 7. The
// term dots . fn comes from the tensor cores in just that layout: rows 0 to 7 of A are the high
// parts of the tokens' `dots` and rows 8 to 15 the low parts, and B has 8 rows of `fn`, high then
// low.
#include <algorithm>

#include "gpu/sum_parts.hpp"
#include "mhc/columns.cuh"
#include "mhc/cuda/passes.hpp"
#include "mhc/gradients.hpp"
#include "mhc/projection.cuh"

namespace hyperfuse::mhc::cuda {
namespace {

using T = gpu::bf16;
using Streams = StreamVectors<4, T, kLaneColumns>;

constexpr int kStreams = 4;
constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
constexpr int kPairs = kLaneColumns / 2;
constexpr int kBandChunks = 8;
constexpr int kBandColumns = kBandChunks * kChunkColumns;
constexpr int kWarps = 8;
constexpr int kMixWeights = (kStreams + 1) * kStreams;

// The B operands, each lane's two registers side by side.
using Band = gpu::BFloat16Parts[kBandChunks][kPairs][kStreams][kRowTiles][gpu::kWarpSize];

struct Params {
  StepBackward backward;
  MixBackward previous;
  const Adjoint<kStreams, float>* adjoints;
  float* mix_parts;  // [tokens, bands, kMixWeights]
  int bands;
};

// Column n of the B operand for pair p is column 2 p + n % 2 of lane t = n / 2.
HF_DEVICE void load_band(Band& band, const Step& step, std::int64_t first_column) {
  const int g = gpu::lane_index() / 4;
  const int t = gpu::lane_index() % 4;
  for (int i = gpu::warp_index(); i < kBandChunks * kStreams; i += kWarps) {
    const int chunk = i / kStreams;
    const int stream = i % kStreams;
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const std::int64_t column =
          first_column + chunk * kChunkColumns + g / 2 * kLaneColumns + 2 * pair + g % 2;
      const auto weight = [&](int row) {
        const bool exists = row < step.rows() && column < step.width;
        return exists ? step.fn.as<float>()[(row * kStreams + stream) * step.width + column] : 0.0F;
      };
      HF_UNROLL
      for (int rows = 0; rows < kRowTiles; ++rows) {
        const int row = rows * kRowsPerTile + 2 * t;
        band[chunk][pair][stream][rows][gpu::lane_index()] =
            gpu::split(weight(row), weight(row + 1));
      }
    }
  }
  __syncthreads();
}

// A lane's 8 columns of its token; zeros past the end.
template <bool kPost>
struct Chunk {
  Streams x, later;
  LaneChunk<T> grad_y, h;
  bool exists;

  static HF_DEVICE Chunk at(const Params& params, std::int64_t token, std::int64_t column) {
    const StepBackward& backward = params.backward;
    const std::int64_t width = backward.step.width;
    const bool exists = token < backward.step.tokens && column < width;
    const std::int64_t row_at = token * width + column;
    const std::int64_t streams_at = token * kStreams * width + column;
    const In x = kPost ? params.previous.mix.x : backward.step.x;
    const In later = backward.grad_x_from_later;
    Chunk chunk{};
    chunk.exists = exists;
    chunk.grad_y = gpu::load_with_neighbours_if(exists, backward.grad_y.as<T>() + row_at);
    if constexpr (kPost)
      chunk.h = gpu::load_with_neighbours_if(exists, params.previous.mix.h.as<T>() + row_at);
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      const std::int64_t at = streams_at + i * width;
      chunk.x.streams[i] = gpu::load_with_neighbours_if(exists, x.as<T>() + at);
      if constexpr (kPost)
        chunk.later.streams[i] = gpu::load_with_neighbours_if(exists && later, later.as<T>() + at);
    }
    return chunk;
  }
};

// One lane's token.
template <bool kPost>
class Token {
 public:
  HF_DEVICE Token(const Params& params, std::int64_t token) : params_(params), token_(token) {
    const Adjoint<kStreams, float>& adjoint = params.adjoints[token];
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      const auto two =
          gpu::load<2>(&adjoint.dots[rows * kRowsPerTile + 2 * (gpu::lane_index() % 4)]);
      dots_[rows] = gpu::split(two[0], two[1]);
    }
    gpu::load_floats<4>(gate_, adjoint.gate);
    x_factor_ = adjoint.x_factor;
    if constexpr (kPost) {
      gpu::load_floats<4>(mix_.weights[0], params.previous.mix.post.as<float>() + token * kStreams);
      HF_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        gpu::load_floats<4>(mix_.weights[1 + i], params.previous.mix.comb.as<float>() +
                                                     (token * kStreams + i) * kStreams);
      }
    }
  }

  template <class Weights>
  HF_DEVICE void run_chunk(const Weights& weights, const Chunk<kPost>& chunk, std::int64_t column) {
    const StepBackward& backward = params_.backward;
    const std::int64_t width = backward.step.width;
    const auto& [x, later, grad_y, h, exists] = chunk;
    Streams grad_x;
    LaneChunk<T> grad_h;  // NOLINT(misc-const-correctness): it is written with kPost.
    HF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      float sources[2][kStreams];
      float grads[2][kStreams];
      x.read_column(2 * pair, sources[0]);
      x.read_column(2 * pair + 1, sources[1]);
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        float sum[4] = {};
        HF_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const int c = 2 * pair + odd;
          const float x_new =
              kPost ? mixed(j, mix_.weights[0], &mix_.weights[1][0], h[c], sources[odd])
                    : sources[odd][j];
          sum[odd] = fmaf(gate_[j], grad_y[c], fmaf(x_factor_, x_new, later.streams[j][c]));
        }
        HF_UNROLL
        for (int rows = 0; rows < kRowTiles; ++rows) {
          const auto [high, low] = dots_[rows];
          const gpu::BFloat16Parts b = weights[pair][j][rows][gpu::lane_index()];
          ptx::mma_bf16(sum, {high, low, high, low}, b.high, b.low);
        }
        grads[0][j] = slice_dot(sum, 0);
        grads[1][j] = slice_dot(sum, 1);
      }

      const auto source_gradient = [&](int s, float first, float second) {
        const float even = mix_.column(s, first, grads[0]);
        return gpu::pack<T>(even, mix_.column(s, second, grads[1]));
      };
      if constexpr (kPost) grad_h.words[pair] = source_gradient(0, h[2 * pair], h[2 * pair + 1]);
      HF_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        grad_x.streams[i].words[pair] = kPost ? source_gradient(1 + i, sources[0][i], sources[1][i])
                                              : gpu::pack<T>(grads[0][i], grads[1][i]);
      }
    }

    if constexpr (kPost)
      gpu::store_if(exists, params_.previous.grad_h.as<T>() + token_ * width + column, grad_h);
    T* target = (kPost ? params_.previous.grad_x : backward.grad_x).template as<T>() +
                token_ * kStreams * width + column;
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) gpu::store_if(exists, target + i * width, grad_x.streams[i]);
  }

  // The band's part of the gradients of `post` and `comb`. Lane t stores their column t.
  HF_DEVICE void store_mix_part(int band, bool exists) const {
    const int t = gpu::lane_index() % 4;
    HF_UNROLL
    for (int s = 0; s <= kStreams; ++s) {
      // Each exchange halves the columns that a lane is left with.
      const auto exchange = [&](int distance, float first, float second) {
        const bool upper = (t & distance) != 0;
        return (upper ? second : first) +
               __shfl_xor_sync(gpu::kAllLanes, upper ? first : second, distance);
      };
      const float (&row)[kStreams] = mix_.grad_weights[s];
      const float lower = exchange(1, row[0], row[1]);
      const float sum = exchange(2, lower, exchange(1, row[2], row[3]));
      if (exists)
        params_.mix_parts[(token_ * params_.bands + band) * kMixWeights + s * kStreams + t] = sum;
    }
  }

 private:
  const Params& params_;
  std::int64_t token_;
  gpu::BFloat16Parts dots_[kRowTiles];
  float gate_[kStreams];
  float x_factor_;
  MixGradient<kStreams, float> mix_;
};

template <bool kPost>
__global__ void __launch_bounds__(kWarps* gpu::kWarpSize, 1)
    grad_streams_mma_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(kAlignment) std::byte memory[];
  Band& weights = *reinterpret_cast<Band*>(memory);
  const Step& step = params.backward.step;
  const int band = static_cast<int>(blockIdx.x % params.bands);
  const std::int64_t band_start = std::int64_t{band} * kBandColumns;
  const std::int64_t first_column = band_start + gpu::lane_index() % 4 * kLaneColumns;
  const int chunks = static_cast<int>(
      min(ceil_div(step.width - band_start, kChunkColumns), std::int64_t{kBandChunks}));
  const int token_stride = static_cast<int>(gridDim.x / params.bands) * kWarps * kTokensPerTile;
  gpu::await_previous_kernel();
  std::int64_t first = (blockIdx.x / params.bands * kWarps + gpu::warp_index()) * kTokensPerTile;
  // Always one chunk is on its way while another is worked on.
  auto next = Chunk<kPost>::at(params, first + gpu::lane_index() / 4, first_column);
  load_band(weights, step, band_start);

  for (; first < step.tokens; first += token_stride) {
    const std::int64_t token = first + gpu::lane_index() / 4;
    Token<kPost> work(params, min(token, step.tokens - 1));
    HF_NO_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const std::int64_t column = first_column + chunk * kChunkColumns;
      const bool wraps = chunk + 1 == chunks;
      const Chunk<kPost> current = next;
      next = Chunk<kPost>::at(params, wraps ? token + token_stride : token,
                              wraps ? first_column : column + kChunkColumns);
      __syncwarp();  // Or the compiler would put those loads after the arithmetic.
      work.run_chunk(weights[chunk], current, column);
    }
    if constexpr (kPost) work.store_mix_part(band, token < step.tokens);
  }
}

}  // namespace

void stream_gradients_mma(const StepBackward& backward, const MixBackward* previous, In adjoints,
                          Call& call) {
  const Step& step = backward.step;
  const auto bands = static_cast<int>(ceil_div(step.width, kBandColumns));
  const Params params{
      .backward = backward,
      .previous = previous == nullptr ? MixBackward{} : *previous,
      .adjoints = adjoints.as<Adjoint<kStreams, float>>(),
      .mix_parts = call.scratch<float>(previous == nullptr ? 0 : step.tokens * bands * kMixWeights),
      .bands = bands};
  const std::int64_t shares =
      std::clamp<std::int64_t>(gpu::multiprocessors(call.device()) / bands, 1,
                               ceil_div(step.tokens, kWarps * kTokensPerTile));
  gpu::Launch{
      .blocks = bands * shares, .threads = kWarps * gpu::kWarpSize, .shared_bytes = sizeof(Band)}
      .enqueue(call,
               previous == nullptr ? grad_streams_mma_kernel<false> : grad_streams_mma_kernel<true>,
               params);
  if (previous == nullptr) return;
  gpu::sum_parts({params.mix_parts, step.tokens, bands, kMixWeights},
                 {previous->grad_post, 0, kStreams},
                 {previous->grad_comb, kStreams, kStreams * kStreams}, call);
}

}  // namespace hyperfuse::mhc::cuda
