// The first pass of the portable step. A block owns 8 rows of `fn` over one group of columns, a
// warp a slice, and keeps them in registers while tiles of tokens go by. So even a single token
// spreads `fn` over many multiprocessors.
#include <algorithm>

#include "mhc/gpu/projection.cuh"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::cuda {
namespace {

constexpr int kMaxSlices = 2 * kMaxStreams;
constexpr int kTileSums = kRowsPerTile + 1;  // A token's 8 dot products, then its squares.

// Loads in flight together: as many as there are registers for.
template <class T>
constexpr int kAlignedBatch = std::is_same_v<T, gpu::bf16> ? 8 : 4;

// The block with the first rows also writes all that follows the last: the squares, and zeros.
HF_DEVICE void store_group_sums(const Step& step, const Slicing& slicing,
                                const float (&slice_sums)[kMaxSlices][kTokensPerTile][kTileSums],
                                std::int64_t first_token, int first_row, int group, float* parts) {
  const int stride = sums_stride(step.streams);
  const int dots = min(step.rows() - first_row, kRowsPerTile);
  const int count = dots + (first_row == 0 ? stride - step.rows() : 0);
  for (unsigned entry = threadIdx.x; entry < kTokensPerTile * count; entry += blockDim.x) {
    const int place = static_cast<int>(entry % kTokensPerTile);
    const int number = static_cast<int>(entry / kTokensPerTile);
    const int index = number < dots ? first_row + number : step.rows() + number - dots;
    if (first_token + place >= step.tokens) continue;
    const bool is_sum = number < dots || index == mix_count(step.streams);
    parts[((first_token + place) * slicing.groups + group) * stride + index] =
        gpu::add_in_order<8>(&slice_sums[0][place][number < dots ? number : kRowsPerTile],
                             is_sum ? 2 * step.streams : 0, kTokensPerTile * kTileSums);
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMaxSlices* gpu::kWarpSize, 1)
    project_kernel(const Step step, const Slicing slicing, float* parts) {
  // Two sets, so that one barrier a tile is enough.
  __shared__ float slice_sums[2][kMaxSlices][kTokensPerTile][kTileSums];

  const int rows = step.rows();
  const unsigned row_tiles = ceil_div(rows, kRowsPerTile);
  // Blocks that read the same tokens are neighbours, so that they meet in L2.
  const int first_row = static_cast<int>(blockIdx.x % row_tiles) * kRowsPerTile;
  const int group = static_cast<int>(blockIdx.x / row_tiles % slicing.groups);
  const unsigned blocks_per_tile = row_tiles * slicing.groups;

  const int slice = gpu::warp_index();
  const int g = gpu::lane_index() / 4;
  const int t = gpu::lane_index() % 4;
  const std::int64_t slice_start = slicing.first_column(group, slice % 2);
  const int columns_left =
      static_cast<int>(min(step.width - slice_start, std::int64_t{slicing.slice_columns})) -
      t * kLaneColumns;
  const std::int64_t row_length = step.streams * step.width;
  const std::int64_t offset = slice / 2 * step.width + slice_start + t * kLaneColumns;
  const auto load_chunk = [&](const auto* matrix, std::int64_t row, std::int64_t row_count,
                              int chunk) {
    const int column = chunk * kChunkColumns;
    return load_lane_chunk<kAligned>(matrix + row * row_length + offset + column,
                                     (row < row_count ? columns_left : 0) - column);
  };

  if (first_row + g < rows) {
    const float* row = step.fn.as<float>() + (first_row + g) * row_length + offset;
    for (int column = 0; column < columns_left; column += kChunkColumns)
      gpu::prefetch(row + column);
  }
  gpu::await_previous_kernel();

  // tf32 parts would take all the registers, so for fp32 every tile reads the weights from L1.
  constexpr bool kWeightsStay = sizeof(T) == 2;
  ChunkWeights<T, 1> weights[kMaxSliceChunks];
  const auto load_weights = [&](int chunk) {
    weights[chunk].set(0, load_chunk(step.fn.as<float>(), first_row + g, rows, chunk));
  };
  if constexpr (kWeightsStay) {
    HF_UNROLL
    for (int chunk = 0; chunk < kMaxSliceChunks; ++chunk) load_weights(chunk);
  }

  int set = 0;
  for (std::int64_t first_token = std::int64_t{blockIdx.x / blocks_per_tile} * kTokensPerTile;
       first_token < step.tokens;
       first_token += gridDim.x / blocks_per_tile * kTokensPerTile, set ^= 1) {
    float dots[1][4] = {};
    float squares = 0;
    constexpr int kBatch = kAligned ? kAlignedBatch<T> : 1;
    HF_UNROLL
    for (int first = 0; first < kMaxSliceChunks; first += kBatch) {
      if (first * kChunkColumns >= slicing.slice_columns) break;
      LaneChunk<T> x[kBatch];
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        x[i] = load_chunk(step.x.as<T>(), first_token + g, step.tokens, first + i);
        if constexpr (!kWeightsStay) load_weights(first + i);
      }
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        weights[first + i].multiply_into(dots, x[i]);
        gpu::add_products(squares, x[i], x[i]);
      }
    }
    auto& mine = slice_sums[set][slice];
    mine[2 * t][g] = slice_dot(dots[0], 0);
    mine[2 * t + 1][g] = slice_dot(dots[0], 1);
    squares = slice_squares(squares);
    if (t == 0) mine[g][kRowsPerTile] = squares;
    __syncthreads();

    store_group_sums(step, slicing, slice_sums[set], first_token, first_row, group, parts);
  }
}

}  // namespace

const float* project(const Step& step, Call& call) {
  const Slicing slicing(step.width);
  auto* parts = call.scratch<float>(step.tokens * slicing.groups * sums_stride(step.streams));
  const int warps = 2 * step.streams;
  const std::int64_t blocks_per_tile =
      std::int64_t{slicing.groups} * ceil_div(step.rows(), kRowsPerTile);
  const int resident_blocks = gpu::multiprocessors(call.device()) * (kMaxSlices / warps);
  const std::int64_t tiles_at_once = std::clamp<std::int64_t>(
      resident_blocks / blocks_per_tile, 1, ceil_div(step.tokens, kTokensPerTile));
  const gpu::Launch launch{.blocks = blocks_per_tile * tiles_at_once,
                           .threads = warps * gpu::kWarpSize};
  gpu::with_device_type(step.dtype, [&]<class T>() {
    launch.enqueue(
        call, step.width % kLaneColumns == 0 ? project_kernel<T, true> : project_kernel<T, false>,
        step, slicing, parts);
  });
  return parts;
}

}  // namespace hyperfuse::mhc::cuda
