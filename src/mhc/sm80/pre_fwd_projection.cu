// The first pass of `pre`. A block keeps some rows of `fn` over one group of columns in registers,
// one split a warp, and loops over tiles of tokens. So even a single token spreads `fn` over many
// SMs.
#include <algorithm>

#include "mhc/sm80/pre.hpp"
#include "mhc/sm80/pre_fwd_post.cuh"

namespace hyperfuse::mhc::sm80 {
namespace {

// With `kPostStreamCount` the kernel begins with `post`, and has that many streams.
template <class Element, bool kIsAligned, int kRowTileCount, int kPostStreamCount = 0>
struct Config {
  using T = Element;
  using Stage = PostStage<T, larger(kPostStreamCount, 1)>;
  static constexpr bool kAligned = kIsAligned;
  static constexpr bool kPost = kPostStreamCount > 0;
  static constexpr int kRowTiles = kRowTileCount;
  static constexpr int kRows = kRowTiles * kRowsPerTile;
  static constexpr int kChunks = max_split_chunks(sizeof(T));
  static constexpr int kMaxUnfusedStreams = kRowTiles > 1 ? 4 : kMaxStreams;
  static constexpr int kMaxWarps = 2 * (kPost ? kPostStreamCount : kMaxUnfusedStreams);
  // The warps that an SM has registers for.
  static constexpr int kResidentWarps = kRowTiles > 1 ? 8 : 16;
};

struct Params {
  PreParams pre;
  PostParams previous;
  SplitK split_k;
  int block_rows, row_blocks;
  float* parts;
};

// Each token's dot products, then its squares.
template <class C>
using SplitSums = float[C::kMaxWarps][kTokensPerTile][C::kRows + 1];

// The sums and the stages are double-buffered by the tile's parity.
template <class C>
struct SharedStorage {
  RowScales<typename C::T, C::kRowTiles> row_scales[C::kMaxWarps];
  SplitSums<C> split_sums[2];
  std::conditional_t<C::kPost, typename C::Stage, char> stages[2];
};

template <class C>
class Block {
  using T = typename C::T;
  using Weights = SplitWeights<T, C::kRowTiles, C::kChunks>;

 public:
  // Blocks that read the same tokens are adjacent, for L2 reuse.
  HF_DEVICE Block(const Params& params, SharedStorage<C>& shared)
      : params_(params),
        pre_(params.pre),
        shared_(shared),
        first_row_(static_cast<int>(blockIdx.x % params.row_blocks) * params.block_rows),
        rows_(min(pre_.rows() - first_row_, params.block_rows)),
        group_(static_cast<int>(blockIdx.x / params.row_blocks % params.split_k.groups)),
        split_(gpu::warp_index()),
        columns_left_(
            static_cast<int>(min(pre_.width - params.split_k.first_column(group_, split_ % 2),
                                 std::int64_t{params.split_k.split_columns})) -
            t() * kLaneColumns) {}

  HF_DEVICE void run() const {
    const unsigned blocks_per_tile = params_.row_blocks * params_.split_k.groups;
    const std::int64_t stride = gridDim.x / blocks_per_tile * kTokensPerTile;
    std::int64_t first_token = std::int64_t{blockIdx.x / blocks_per_tile} * kTokensPerTile;
    prefetch(first_token);
    ptx::pdl_wait_and_trigger();
    if constexpr (C::kPost) shared_.stages[0].start_loading(params_.previous, tile_at(first_token));
    const Weights weights(shared_.row_scales[split_], [&](int rows, int chunk) {
      const int row = rows * kRowsPerTile + g();
      return load_chunk(split_of(pre_.fn.as<float>(), first_row_ + row), row < rows_, chunk);
    });

    HF_NO_UNROLL
    for (int set = 0; first_token < pre_.tokens; first_token += stride, set ^= 1) {
      const T* x = split_of(pre_.x.as<T>(), first_token + g());
      if constexpr (C::kPost) {
        // The barrier at the end of the last iteration has freed the other stage.
        shared_.stages[set ^ 1].start_loading(params_.previous, tile_at(first_token + stride));
        ptx::cp_async_wait<1>();
        __syncthreads();
        shared_.stages[set].mix(params_.previous, tile_at(first_token), first_row_ == 0);
        __syncthreads();
        x = shared_.stages[set].x_new(g(), split_ / 2) + column_in_group();
      }
      project(weights, x, first_token + g() < pre_.tokens, shared_.split_sums[set]);
      __syncthreads();
      store_group_sums(shared_.split_sums[set], first_token);
    }
  }

 private:
  static HF_DEVICE int g() { return gpu::lane_index() / 4; }
  static HF_DEVICE int t() { return gpu::lane_index() % 4; }

  HF_DEVICE int column_in_group() const {
    return split_ % 2 * params_.split_k.split_columns + t() * kLaneColumns;
  }

  // The lane's first element in a row of a [rows, n d] matrix.
  template <class Value>
  HF_DEVICE const Value* split_of(const Value* matrix, std::int64_t row) const {
    return matrix + (row * pre_.streams + split_ / 2) * pre_.width +
           params_.split_k.first_column(group_) + column_in_group();
  }

  template <class Value>
  HF_DEVICE LaneChunk<Value> load_chunk(const Value* first, bool exists, int chunk) const {
    const int column = chunk * kChunkColumns;
    return load_lane_chunk<C::kAligned>(first + column, (exists ? columns_left_ : 0) - column);
  }

  HF_DEVICE typename C::Stage::Tile tile_at(std::int64_t first_token) const {
    const std::int64_t first = params_.split_k.first_column(group_);
    return {first_token, first,
            static_cast<int>(min(params_.split_k.first_column(group_ + 1), pre_.width) - first)};
  }

  HF_DEVICE void prefetch(std::int64_t first_token) const {
    const auto prefetch_split = [&](const auto* first) {
      HF_NO_UNROLL
      for (int column = 0; column < columns_left_; column += kChunkColumns)
        ptx::prefetch_l2(first + column);
    };
    HF_NO_UNROLL
    for (int row = g(); row < rows_; row += kRowsPerTile)
      prefetch_split(split_of(pre_.fn.as<float>(), first_row_ + row));
    if (first_row_ > 0) return;
    if constexpr (C::kPost) {
      C::Stage::prefetch(params_.previous, tile_at(first_token));
    } else if (first_token + g() < pre_.tokens) {
      prefetch_split(split_of(pre_.x.as<T>(), first_token + g()));
    }
  }

  HF_DEVICE void project(const Weights& weights, const T* x, bool exists,
                         SplitSums<C>& split_sums) const {
    // Loads in flight together.
    constexpr int kBatch = C::kAligned && !C::kPost ? C::kChunks : 1;
    float dots[C::kRowTiles][4] = {};
    float squares = 0;
    HF_UNROLL
    for (int first = 0; first < C::kChunks; first += kBatch) {
      if (!C::kAligned && first * kChunkColumns >= params_.split_k.split_columns) break;
      LaneChunk<T> batch[kBatch];
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = load_chunk(x, exists, first + i);
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (sizeof(T) == 4 && first + i > 0) gpu::scheduling_barrier(first + i);
        weights.multiply_into(dots, first + i, batch[i]);
        gpu::add_products(squares, batch[i], batch[i]);
      }
    }
    auto& own = split_sums[split_];
    HF_UNROLL
    for (int i = 0; i < 2 * C::kRowTiles; ++i)
      own[2 * t() + i % 2][i / 2 * kRowsPerTile + g()] =
          split_dot(dots[i / 2], i % 2) * shared_.row_scales[split_].inverse(i / 2);
    squares = split_squares(squares);
    if (t() == 0) own[g()][C::kRows] = squares;
  }

  // The block with the first rows also writes the squares, and zeros in the remaining entries.
  HF_DEVICE void store_group_sums(const SplitSums<C>& split_sums, std::int64_t first_token) const {
    const int stride = sums_stride(pre_.streams);
    const int count = rows_ + (first_row_ == 0 ? stride - pre_.rows() : 0);
    HF_NO_UNROLL
    for (unsigned entry = threadIdx.x; entry < kTokensPerTile * count; entry += blockDim.x) {
      const int token_in_tile = static_cast<int>(entry % kTokensPerTile);
      const int number = static_cast<int>(entry / kTokensPerTile);
      const int index = number < rows_ ? first_row_ + number : pre_.rows() + number - rows_;
      if (first_token + token_in_tile >= pre_.tokens) continue;
      const bool is_sum = number < rows_ || index == mix_count(pre_.streams);
      params_.parts[((first_token + token_in_tile) * params_.split_k.groups + group_) * stride +
                    index] =
          gpu::add_in_order<8>(&split_sums[0][token_in_tile][number < rows_ ? number : C::kRows],
                               is_sum ? 2 * pre_.streams : 0, kTokensPerTile * (C::kRows + 1));
    }
  }

  const Params& params_;
  const PreParams& pre_;
  SharedStorage<C>& shared_;
  int first_row_, rows_, group_, split_;
  int columns_left_;  // Of the split, from the lane's first.
};

template <class C>
__global__ void __launch_bounds__(C::kMaxWarps* gpu::kWarpSize, C::kResidentWarps / C::kMaxWarps)
    project_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(SharedStorage<C>) <= gpu::kPortableSharedBytes);
  extern __shared__ __align__(kAlignment) std::byte memory[];
  Block<C>(params, *reinterpret_cast<SharedStorage<C>*>(memory)).run();
}

template <class C>
void enqueue(Params params, Call& call) {
  const PreParams& pre = params.pre;
  const int warps = 2 * pre.streams;
  const int multiprocessors = gpu::multiprocessors(call.device());
  const std::int64_t tiles = ceil_div(pre.tokens, kTokensPerTile);
  const auto blocks_per_tile = [&](int rows) {
    return std::int64_t{params.split_k.groups} * ceil_div(pre.rows(), rows);
  };
  // With few tokens, loading `fn` takes longest, so idle SMs get a share of its rows.
  params.block_rows = C::kRows;
  while (params.block_rows > 2 && tiles * blocks_per_tile(params.block_rows / 2) <= multiprocessors)
    params.block_rows /= 2;
  params.row_blocks = ceil_div(pre.rows(), params.block_rows);
  const int resident_blocks = multiprocessors * (C::kResidentWarps / warps);
  const std::int64_t tiles_at_once =
      std::clamp<std::int64_t>(resident_blocks / blocks_per_tile(params.block_rows), 1, tiles);
  gpu::Launch{.blocks = blocks_per_tile(params.block_rows) *
                        ceil_div(tiles, ceil_div(tiles, tiles_at_once)),
              .threads = warps * gpu::kWarpSize,
              .shared_bytes = sizeof(SharedStorage<C>)}
      .enqueue(call, project_kernel<C>, params);
}

}  // namespace

const float* project(const PreParams& pre, const PostParams* previous, SplitK split_k, Call& call) {
  const Params params{
      .pre = pre,
      .previous = previous == nullptr ? PostParams{} : *previous,
      .split_k = split_k,
      .block_rows = 0,
      .row_blocks = 0,
      .parts = call.scratch<float>(pre.tokens * split_k.groups * sums_stride(pre.streams))};
  gpu::with_device_type(pre.dtype, [&]<class T>() {
    // fp32 has narrow groups, so a block holds all the rows of 4 streams.
    constexpr int kRowTiles = sizeof(T) == 4 ? mix_count(4) / kRowsPerTile : 1;
    if (pre.width % kLaneColumns != 0) return enqueue<Config<T, false, 1>>(params, call);
    if constexpr (sizeof(T) == 4) {
      if (previous != nullptr && pre.streams == 4)
        return enqueue<Config<T, true, kRowTiles, 4>>(params, call);
    }
    if (previous != nullptr) return enqueue<Config<T, true, 1, 2>>(params, call);
    if (pre.streams <= 4 && pre.rows() > kRowsPerTile)
      return enqueue<Config<T, true, kRowTiles>>(params, call);
    enqueue<Config<T, true, 1>>(params, call);
  });
  return params.parts;
}

}  // namespace hyperfuse::mhc::sm80
