// The first pass of `pre`. A block keeps 8 rows of `fn` over one group of columns in registers, one
// split a warp, and loops over tiles of tokens. So even a single token spreads `fn` over many SMs.
#include <algorithm>

#include "mhc/gpu/projection.cuh"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kMaxSplits = 2 * kMaxStreams;
constexpr int kTileSums = kRowsPerTile + 1;  // A token's 8 dot products, then its squares.

// Loads in flight together: as many as there are registers for.
template <class T>
constexpr int kAlignedBatch = std::is_same_v<T, gpu::bf16> ? 8 : 4;

// The block with the first rows also writes the squares, and zeros in the remaining entries.
HF_DEVICE void store_group_sums(const PreParams& pre, const SplitK& split_k,
                                const float (&split_sums)[kMaxSplits][kTokensPerTile][kTileSums],
                                std::int64_t first_token, int first_row, int group, float* parts) {
  const int stride = sums_stride(pre.streams);
  const int dots = min(pre.rows() - first_row, kRowsPerTile);
  const int count = dots + (first_row == 0 ? stride - pre.rows() : 0);
  for (unsigned entry = threadIdx.x; entry < kTokensPerTile * count; entry += blockDim.x) {
    const int token_in_tile = static_cast<int>(entry % kTokensPerTile);
    const int number = static_cast<int>(entry / kTokensPerTile);
    const int index = number < dots ? first_row + number : pre.rows() + number - dots;
    if (first_token + token_in_tile >= pre.tokens) continue;
    const bool is_sum = number < dots || index == mix_count(pre.streams);
    parts[((first_token + token_in_tile) * split_k.groups + group) * stride + index] =
        gpu::add_in_order<8>(&split_sums[0][token_in_tile][number < dots ? number : kRowsPerTile],
                             is_sum ? 2 * pre.streams : 0, kTokensPerTile * kTileSums);
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMaxSplits* gpu::kWarpSize, 1)
    project_kernel(const PreParams pre, const SplitK split_k, float* parts) {
  // Double-buffered, so that one barrier a tile is enough.
  __shared__ float split_sums[2][kMaxSplits][kTokensPerTile][kTileSums];

  const int rows = pre.rows();
  const unsigned row_tiles = ceil_div(rows, kRowsPerTile);
  // Blocks that read the same tokens are adjacent, for L2 reuse.
  const int first_row = static_cast<int>(blockIdx.x % row_tiles) * kRowsPerTile;
  const int group = static_cast<int>(blockIdx.x / row_tiles % split_k.groups);
  const unsigned blocks_per_tile = row_tiles * split_k.groups;

  const int split = gpu::warp_index();
  const int g = gpu::lane_index() / 4;
  const int t = gpu::lane_index() % 4;
  const std::int64_t split_start = split_k.first_column(group, split % 2);
  const int columns_left =
      static_cast<int>(min(pre.width - split_start, std::int64_t{split_k.split_columns})) -
      t * kLaneColumns;
  const std::int64_t row_length = pre.streams * pre.width;
  const std::int64_t offset = split / 2 * pre.width + split_start + t * kLaneColumns;
  const auto load_chunk = [&](const auto* matrix, std::int64_t row, std::int64_t row_count,
                              int chunk) {
    const int column = chunk * kChunkColumns;
    return load_lane_chunk<kAligned>(matrix + row * row_length + offset + column,
                                     (row < row_count ? columns_left : 0) - column);
  };

  if (first_row + g < rows) {
    const float* row = pre.fn.as<float>() + (first_row + g) * row_length + offset;
    for (int column = 0; column < columns_left; column += kChunkColumns)
      ptx::prefetch_l2(row + column);
  }
  ptx::pdl_wait_and_trigger();

  // tf32 parts would take all the registers, so for fp32 every tile reads the weights from L1.
  constexpr bool kWeightsStay = sizeof(T) == 2;
  ChunkWeights<T, 1> weights[kMaxSplitChunks];
  const auto load_weights = [&](int chunk) {
    weights[chunk].set(0, load_chunk(pre.fn.as<float>(), first_row + g, rows, chunk));
  };
  if constexpr (kWeightsStay) {
    HF_UNROLL
    for (int chunk = 0; chunk < kMaxSplitChunks; ++chunk) load_weights(chunk);
  }

  int set = 0;
  for (std::int64_t first_token = std::int64_t{blockIdx.x / blocks_per_tile} * kTokensPerTile;
       first_token < pre.tokens;
       first_token += gridDim.x / blocks_per_tile * kTokensPerTile, set ^= 1) {
    float dots[1][4] = {};
    float squares = 0;
    constexpr int kBatch = kAligned ? kAlignedBatch<T> : 1;
    HF_UNROLL
    for (int first = 0; first < kMaxSplitChunks; first += kBatch) {
      if (first * kChunkColumns >= split_k.split_columns) break;
      LaneChunk<T> x[kBatch];
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        x[i] = load_chunk(pre.x.as<T>(), first_token + g, pre.tokens, first + i);
        if constexpr (!kWeightsStay) load_weights(first + i);
      }
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        weights[first + i].multiply_into(dots, x[i]);
        gpu::add_products(squares, x[i], x[i]);
      }
    }
    auto& mine = split_sums[set][split];
    mine[2 * t][g] = split_dot(dots[0], 0);
    mine[2 * t + 1][g] = split_dot(dots[0], 1);
    squares = split_squares(squares);
    if (t == 0) mine[g][kRowsPerTile] = squares;
    __syncthreads();

    store_group_sums(pre, split_k, split_sums[set], first_token, first_row, group, parts);
  }
}

}  // namespace

const float* project(const PreParams& pre, Call& call) {
  const SplitK split_k(pre.width);
  auto* parts = call.scratch<float>(pre.tokens * split_k.groups * sums_stride(pre.streams));
  const int warps = 2 * pre.streams;
  const std::int64_t blocks_per_tile =
      std::int64_t{split_k.groups} * ceil_div(pre.rows(), kRowsPerTile);
  const int resident_blocks = gpu::multiprocessors(call.device()) * (kMaxSplits / warps);
  const std::int64_t tiles_at_once = std::clamp<std::int64_t>(resident_blocks / blocks_per_tile, 1,
                                                              ceil_div(pre.tokens, kTokensPerTile));
  const gpu::Launch launch{.blocks = blocks_per_tile * tiles_at_once,
                           .threads = warps * gpu::kWarpSize};
  gpu::with_device_type(pre.dtype, [&]<class T>() {
    launch.enqueue(
        call, pre.width % kLaneColumns == 0 ? project_kernel<T, true> : project_kernel<T, false>,
        pre, split_k, parts);
  });
  return parts;
}

}  // namespace hyperfuse::mhc::sm80
