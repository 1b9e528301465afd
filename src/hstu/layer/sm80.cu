// A block computes a 64 x 64 tile. It copies single values, so the factors may have any strides.
#include <algorithm>

#include "gpu/reduce.cuh"
#include "gpu/silu.cuh"
#include "gpu/sm80/tile.cuh"
#include "gpu/sum_parts.hpp"
#include "hstu/layer/params.hpp"

namespace hyperfuse::hstu::sm80 {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 64;
constexpr int kChunk = 32;  // Columns of the factors.

using Tile = gpu::sm80::Tile<float, kRows, kChunk>;

// Neighbouring lanes go along the axis that is contiguous.
HF_DEVICE void load(Tile& tile, const LinearParams::Factor& factor, int first_row, Range columns) {
  const auto thread = static_cast<int>(threadIdx.x);
  const bool is_by_rows = factor.column_stride == 1;
  const int row_step = is_by_rows ? kThreads / kChunk : 0;
  const int column_step = is_by_rows ? 0 : kThreads / kRows;
  int row = is_by_rows ? thread / kChunk : thread % kRows;
  int column = is_by_rows ? thread % kChunk : thread / kRows;
  const float* from = factor.data + (first_row + row) * factor.row_stride +
                      (columns.begin + column) * factor.column_stride;
  const std::int64_t step = row_step * factor.row_stride + column_step * factor.column_stride;
  HF_UNROLL
  for (int i = 0; i < kRows * kChunk / kThreads;
       ++i, from += step, row += row_step, column += column_step) {
    ptx::cp_async_word(row < factor.rows - first_row && column < columns.size(),
                       &tile.rows[row][column], from);
  }
}

// `parts` is [splits, the result and then the rows' sums], or null.
__global__ void __launch_bounds__(kThreads, 4)
    linear_kernel(const __grid_constant__ LinearParams params, int split_columns, float* parts) {
  __shared__ Tile tiles[2][2];
  const int width = params.b.rows;
  const unsigned across = ceil_div(width, kRows);
  const unsigned down = ceil_div(params.a.rows, kRows);
  const auto first_column = static_cast<int>(blockIdx.x % across * kRows);
  const auto first_row = static_cast<int>(blockIdx.x / across % down * kRows);
  const auto split = static_cast<int>(blockIdx.x / across / down);
  const Range summed =
      Range{split * split_columns, (split + 1) * split_columns}.within({0, params.columns});
  const auto load_chunk = [&](int first, int stage) {
    load(tiles[stage][0], params.a, first_row, {first, summed.end});
    load(tiles[stage][1], params.b, first_column, {first, summed.end});
    ptx::cp_async_commit();
  };
  const int warp_row = gpu::warp_index() * gpu::kWarpRows;
  const bool sums_rows = params.row_sums != nullptr && first_column == 0 && threadIdx.x < kRows;
  float sums[kRows / 2] = {};
  float row_sum = 0;
  ptx::pdl_wait_and_trigger();
  load_chunk(summed.begin, 0);
  HF_NO_UNROLL
  for (int first = summed.begin, stage = 0; first < summed.end; first += kChunk, stage ^= 1) {
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (first + kChunk < summed.end) load_chunk(first + kChunk, stage ^ 1);
    gpu::sm80::gemm_qk<gpu::sm80::Tf32OperandA>(sums,
                                                tiles[stage][0].part<gpu::kWarpRows>(warp_row),
                                                tiles[stage][1], min(summed.end - first, kChunk));
    if (!sums_rows) continue;
    float values[kChunk];
    gpu::load_floats<Tile::kUnit>(values, tiles[stage][0].rows[threadIdx.x]);
    float of_chunk = 0;
    gpu::accumulate<kChunk>(of_chunk, values);
    row_sum += of_chunk;
  }

  const std::int64_t count = std::int64_t{params.a.rows} * width;
  float* out = parts == nullptr ? params.out : parts + split * (count + params.a.rows);
  if (const int row = first_row + static_cast<int>(threadIdx.x); sums_rows && row < params.a.rows)
    (parts == nullptr ? params.row_sums : out + count)[row] = row_sum;
  HF_UNROLL
  for (int i = 0; i < kRows / 2; ++i) {
    const std::int64_t row = first_row + warp_row + gpu::first_lane_row() + 8 * gpu::half_of(i);
    const int column = first_column + gpu::first_lane_column() + gpu::column_of(i);
    if (row >= params.a.rows || column >= width) continue;
    const float value =
        sums[i] + (params.bias == nullptr ? 0 : __ldg(params.bias + column * params.bias_stride));
    out[row * width + column] = value;
    if (const int place = column - params.first_activated;
        params.activated != nullptr && place >= 0)
      params.activated[row * (width - params.first_activated) + place] =
          gpu::Silu<float>(value, 0).value;
  }
}

}  // namespace

void run(const LinearParams& params, Call& call) {
  constexpr int kEnoughBlocks = 256;
  constexpr int kLeastSplit = 4 * kChunk;
  const int tiles = ceil_div(params.a.rows, kRows) * ceil_div(params.b.rows, kRows);
  const int wanted = params.is_split ? std::max(kEnoughBlocks / tiles, 1) : 1;
  const int split_columns =
      std::max(round_up(ceil_div(params.columns, wanted), kChunk), kLeastSplit);
  const int splits = ceil_div(params.columns, split_columns);
  const std::int64_t count = std::int64_t{params.a.rows} * params.b.rows;
  auto* parts = call.scratch<float>(splits > 1 ? splits * (count + params.a.rows) : 0);
  gpu::Launch{.blocks = std::int64_t{tiles} * splits, .threads = kThreads}.enqueue(
      call, linear_kernel, params, split_columns, parts);
  if (parts == nullptr) return;
  gpu::sum_parts({parts, 1, splits, count + params.a.rows}, {{params.out}, 0, count},
                 {{params.row_sums}, count, params.row_sums != nullptr ? params.a.rows : 0}, call);
}

}  // namespace hyperfuse::hstu::sm80
