// The gradient of `fn` for four bf16 streams: the sum over tokens of dots (x) x, on the tensor
// cores.
//
// A block owns a band of 128 columns of every stream, and a share of the tokens. For each tile of
// 16 tokens, a half-warp a token puts the band (with kPost, of x_new) and the high and low parts of
// `dots` into shared memory. Read transposed, they are the A and the B operands.
#include <algorithm>

#include "gpu/launch.cuh"
#include "gpu/sum_parts.hpp"
#include "mhc/columns.cuh"
#include "mhc/cuda/passes.hpp"
#include "mhc/gradients.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::mhc::cuda {
namespace {

using T = gpu::bf16;

constexpr int kStreams = 4;
constexpr int kRows = mix_count(kStreams);
constexpr int kFloats = kRows + kStreams + kStreams * kStreams;
constexpr int kRowTiles = kRows / 8;
constexpr int kTokens = 16;
constexpr int kLanes = 16;  // A token's.
constexpr int kCount = gpu::kFullVector<T>;
constexpr int kBandColumns = kLanes * kCount;
constexpr int kThreads = kTokens * kLanes;
constexpr int kWarpColumns = kStreams * kBandColumns / (kThreads / gpu::kWarpSize);
constexpr int kColumnTiles = kWarpColumns / 16;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kStages = 3;
// Tensor cores truncate their sums, which over more tokens would add up to a bias.
constexpr int kMaxShareTokens = 1024;

// An odd number of 16-byte units, so that 8 tokens' rows fall in different banks.
struct alignas(kAlignment) StagedToken {
  T x[kStreams * kBandColumns];
  T dots[2][kRows];  // High, low.
  T padding[8];
};
static_assert(sizeof(StagedToken) / 16 % 2 == 1);

struct Params {
  Step step;
  Mix previous;
  const Adjoint<kStreams, float>* adjoints;
  float* parts;  // [shares, rows, n d]
  int bands;
};

// A token's inputs as they come from memory.
struct alignas(kAlignment) LoadedToken {
  T x[kStreams][kBandColumns];
  T h[kBandColumns];
  float floats[kFloats];  // `dots`, `post`, `comb`
};

struct Shared {
  LoadedToken loaded[kStages][kTokens];
  StagedToken tile[kTokens];
};

// A lane's copies for its place in every tile. Zeros for a token or columns past the end.
template <bool kPost>
class Loader {
 public:
  HF_DEVICE Loader(const Params& params, std::int64_t token, std::int64_t column)
      : params_(params),
        token_(token),
        column_(column),
        lane_(static_cast<int>(threadIdx.x % kLanes)) {
    // The first lanes have 4 floats each of `dots`, then of `post`, then of `comb`.
    const int first = 4 * lane_;
    const Mix& mix = params.previous;
    if (first < kRows) {
      floats_ = params.adjoints->dots + first;
      floats_stride_ = sizeof(*params.adjoints) / sizeof(float);
    } else if (first < kRows + kStreams) {
      floats_ = mix.post.as<float>();
      floats_stride_ = kStreams;
    } else {
      floats_ = mix.comb.as<float>() + (first - kRows - kStreams);
      floats_stride_ = kStreams * kStreams;
    }
  }

  HF_DEVICE void start(LoadedToken& loaded, int token_stride) {
    const std::int64_t width = params_.step.width;
    const bool exists = token_ < params_.step.tokens;
    const bool in_row = exists && column_ < width;
    const std::int64_t row_start = token_ * width;
    const T* x = (kPost ? params_.previous.x : params_.step.x).template as<T>() +
                 kStreams * row_start + column_;
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i, x += width)
      ptx::copy_or_zero(in_row, &loaded.x[i][lane_ * kCount], x);
    if constexpr (kPost) {
      ptx::copy_or_zero(in_row, &loaded.h[lane_ * kCount],
                        params_.previous.h.as<T>() + row_start + column_);
    }
    if (4 * lane_ < (kPost ? kFloats : kRows)) {
      ptx::copy_or_zero(exists, loaded.floats + 4 * lane_, floats_ + token_ * floats_stride_);
    }
    ptx::commit_copies();
    token_ += token_stride;
  }

 private:
  const Params& params_;
  std::int64_t token_, column_;
  int lane_;
  const float* floats_;
  int floats_stride_;
};

template <bool kPost>
HF_DEVICE void stage(StagedToken& staged, const LoadedToken& loaded) {
  const int lane = static_cast<int>(threadIdx.x % kLanes);
  // NOLINTNEXTLINE(misc-const-correctness): it is written with kPost.
  StreamVectors<kStreams, T, kCount> x(&loaded.x[0][lane * kCount], kBandColumns);
  if constexpr (kPost)
    x = x.mix({loaded.floats + kRows, loaded.floats + kRows + kStreams},
              gpu::load<kCount>(&loaded.h[lane * kCount]));
  HF_UNROLL
  for (int i = 0; i < kStreams; ++i) {
    reinterpret_cast<gpu::Vector<T, kCount>*>(staged.x)[i * kLanes + lane] = x.streams[i];
  }
  if (2 * lane < kRows) {
    const auto [high, low] = gpu::split(loaded.floats[2 * lane], loaded.floats[2 * lane + 1]);
    reinterpret_cast<std::uint32_t*>(staged.dots[0])[lane] = high;
    reinterpret_cast<std::uint32_t*>(staged.dots[1])[lane] = low;
  }
}

HF_DEVICE void multiply(float (&sums)[kColumnTiles][kRowTiles][4],
                        const StagedToken (&tile)[kTokens], int warp) {
  const int matrix = gpu::lane_index() / 8;
  const int row = gpu::lane_index() % 8;
  std::uint32_t dots[kRowTiles][4];
  HF_UNROLL
  for (int rows = 0; rows < kRowTiles; ++rows) {
    ptx::load_transposed(dots[rows], &tile[matrix % 2 * 8 + row].dots[matrix / 2][8 * rows]);
  }
  HF_UNROLL
  for (int columns = 0; columns < kColumnTiles; ++columns) {
    std::uint32_t x[4];
    ptx::load_transposed(
        x, &tile[matrix / 2 * 8 + row].x[warp * kWarpColumns + 16 * columns + matrix % 2 * 8]);
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      ptx::mma_bf16(sums[columns][rows], x, dots[rows][2], dots[rows][3]);
      ptx::mma_bf16(sums[columns][rows], x, dots[rows][0], dots[rows][1]);
    }
  }
}

template <bool kPost>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    grad_fn_mma_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(kAlignment) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Step& step = params.step;
  const int warp = gpu::warp_index();
  const int share = static_cast<int>(blockIdx.x / params.bands);
  const std::int64_t band_start = std::int64_t{blockIdx.x % params.bands} * kBandColumns;
  const std::int64_t column = band_start + threadIdx.x % kLanes * kCount;
  const int place = static_cast<int>(threadIdx.x / kLanes);
  const int token_stride = static_cast<int>(gridDim.x / params.bands) * kTokens;
  gpu::await_previous_kernel();

  float sums[kColumnTiles][kRowTiles][4] = {};
  Loader<kPost> loader(params, share * kTokens + place, column);
  for (auto& stage : shared.loaded) loader.start(stage[place], token_stride);
  int slot = 0;
  for (std::int64_t first = share * kTokens; first < step.tokens; first += token_stride) {
    ptx::wait_copies<kStages - 1>();
    __syncthreads();
    stage<kPost>(shared.tile[place], shared.loaded[slot][place]);
    __syncthreads();
    loader.start(shared.loaded[slot][place], token_stride);
    multiply(sums, shared.tile, warp);
    slot = slot + 1 == kStages ? 0 : slot + 1;
  }
  ptx::wait_copies<0>();

  const int stream = warp * kWarpColumns / kBandColumns;
  HF_UNROLL
  for (int i = 0; i < kColumnTiles * kRowTiles * 4; ++i) {
    const int columns = i / 4 / kRowTiles;
    const int rows = i / 4 % kRowTiles;
    const int row = 8 * rows + gpu::lane_index() % 4 * 2 + i % 2;
    const std::int64_t at = band_start + warp * kWarpColumns % kBandColumns + 16 * columns +
                            i / 2 % 2 * 8 + gpu::lane_index() / 4;
    if (row < step.rows() && at < step.width) {
      params.parts[((share * step.rows() + row) * kStreams + stream) * step.width + at] =
          sums[columns][rows][i % 4];
    }
  }
}

}  // namespace

void fn_gradient_mma(const StepBackward& backward, const Mix* previous, In adjoints, Call& call) {
  const Step& step = backward.step;
  const auto bands = static_cast<int>(ceil_div(step.width, kBandColumns));
  const int wave =
      std::max(kBlocksPerMultiprocessor * gpu::multiprocessors(call.device()) / bands, 1);
  const std::int64_t shares = std::min(round_up(ceil_div(step.tokens, kMaxShareTokens), wave),
                                       ceil_div(step.tokens, 4 * kTokens));
  const gpu::PartialSums parts(backward.grad_fn, 1, shares, step.rows() * kStreams * step.width,
                               call);
  const Params params{step, previous == nullptr ? Mix{} : *previous,
                      adjoints.as<Adjoint<kStreams, float>>(), parts.values(), bands};
  gpu::Launch{.blocks = bands * shares, .threads = kThreads, .shared_bytes = sizeof(Shared)}
      .enqueue(call, previous == nullptr ? grad_fn_mma_kernel<false> : grad_fn_mma_kernel<true>,
               params);
  parts.sum(call);
}

}  // namespace hyperfuse::mhc::cuda
