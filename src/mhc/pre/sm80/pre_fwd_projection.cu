// The first pass of `pre`. A block keeps rows of `fn` over one half of a group in registers, and
// loops over tiles of tokens. With few tokens it has few rows, so that `fn` spreads over many SMs.
#include <algorithm>
#include <cstddef>

#include "mhc/pre/sm80/pre_fwd_early_collapse.cuh"
#include "mhc/pre/sm80/pre_fwd_stage.cuh"
#include "ptx/barrier.cuh"

namespace hyperfuse::mhc::sm80 {
namespace {

// A warp multiplies one split by `kRowTiles` tiles of rows.
template <class Element, int kMaxStreamCount, bool kIsAligned>
struct Config {
  using T = Element;
  using Stage = ProjectionStage<T, kMaxStreamCount, kIsAligned>;
  static constexpr bool kAligned = kIsAligned;
  static constexpr int kStreams = kMaxStreamCount;
  static constexpr int kRows = mix_count(kStreams);
  static constexpr int kRowTiles = kStreams > 4 ? kRows / kRowsPerTile : 1;
  static constexpr int kWarpRows = kRowTiles * kRowsPerTile;
  static constexpr int kMaxWarps = larger(kStreams * kRows / kWarpRows, kTokensPerTile);
  static constexpr int kChunks = max_split_columns(sizeof(T), kStreams) / kChunkColumns;
  static constexpr int kBatch = smaller(kChunks, 4);  // Chunks of x in registers.

  // Leaves room for a second block, or for the next kernel's first.
  static constexpr int kFewStreamRegisters = kAligned && !std::is_same_v<T, gpu::fp16> ? 128 : 168;
  static constexpr int kRegisters = kStreams > 4 ? 255 : kFewStreamRegisters;
  // Whether there are registers for the warps of an early collapse.
  static constexpr bool kMayCollapse = kStreams == 4 && kRegisters <= 128;

  // The dot products of the block's rows. The last vector begins with the squares.
  using SplitSums = float[kStreams][kTokensPerTile][kRows + 4];
  static constexpr int kStages = std::min<int>(
      (gpu::kPortableSharedBytes - 2 * sizeof(SplitSums) - 2 * sizeof(typename Stage::Copies)) /
          sizeof(Stage),
      4);
};

template <class C>
struct SharedStorage {
  typename C::Stage::Copies copies;
  typename C::SplitSums split_sums[2];  // By the tile's parity.
  RowScales<typename C::T, C::kRowTiles> row_scales[C::kMaxWarps];
  Progress progress;
  typename C::Stage stages[C::kStages];  // A launch with one tile a block may have only the first.
};

template <class C, bool kCollapses>
class Block {
  using T = typename C::T;
  using Weights = SplitWeights<T, C::kRowTiles, C::kChunks>;

 public:
  // Blocks that read the same tokens are adjacent, for L2 reuse.
  HF_DEVICE Block(const ProjectionParams& params, SharedStorage<C>& shared)
      : params_(params),
        pre_(params.pre),
        shared_(shared),
        warp_(gpu::warp_index()),
        first_row_(static_cast<int>(blockIdx.x % params.row_blocks) * params.block_rows),
        rows_(min(pre_.rows() - first_row_, params.block_rows)),
        half_(static_cast<int>(blockIdx.x / params.row_blocks % params.split_k.halves())),
        columns_(static_cast<int>(
            min(pre_.width - first_column(), std::int64_t{params.split_k.split_columns}))) {}

  HF_DEVICE void run() const {
    const int stride = params_.results.token_splits * kTokensPerTile;
    std::int64_t first_token =
        blockIdx.x / params_.row_blocks / params_.split_k.halves() * kTokensPerTile;
    prefetch_weights();
    initialise(first_token);
    ptx::pdl_wait_and_trigger();
    if constexpr (kCollapses) {
      if (warp_ >= C::kMaxWarps) {
        return EarlyCollapse<T>(pre_, params_.split_k, params_.results,
                                static_cast<int>(blockIdx.x), warp_ - C::kMaxWarps)
            .run(shared_.progress);
      }
    }
    HF_NO_UNROLL
    for (int tile = 0; tile < C::kStages - 1; ++tile)
      start_loading(tile, first_token + tile * stride);
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the launch has at most kMaxWarps.
    const Weights weights(shared_.row_scales[warp_], [&](int rows, int chunk) {
      const int row = warp_row() + rows * kRowsPerTile + g();
      const int column = chunk * kChunkColumns + t() * kLaneColumns;
      return gpu::load_run<C::kAligned>(weights_of(row) + column,
                                        (has_row(row) ? columns_ : 0) - column);
    });

    HF_NO_UNROLL
    for (unsigned tile = 0;; ++tile, first_token += stride) {
      auto& stage = shared_.stages[tile % C::kStages];
      ptx::cp_async_wait<C::kStages - 2>();
      __syncwarp();
      if (C::kAligned && params_.previous.h && has_token(first_token))
        stage.mix(params_.previous, token_columns(first_token), warp_, first_row_ == 0);
      synchronise(static_cast<int>(tile) - 1);
      if (tile > 0) store_sums(shared_.split_sums[(tile - 1) % 2], first_token - stride);
      if (first_token >= pre_.tokens) break;
      start_loading(tile + C::kStages - 1, first_token + (C::kStages - 1) * stride);
      if (has_row(warp_row()))
        project(weights, stage.row(g(), stream()), first_token + g() < pre_.tokens,
                shared_.split_sums[tile % 2]);
    }
    if constexpr (kCollapses) {
      synchronise(kAllTiles);
      if (threadIdx.x == 0) EarlyCollapse<T>::publish(params_.results, kAllTiles);
    }
  }

 private:
  // Among the projecting warps, each of which has stored all its results of that many tiles.
  HF_DEVICE void synchronise(int tiles_done) const {
    if constexpr (kCollapses) {
      ptx::named_barrier_sync(1, C::kMaxWarps * gpu::kWarpSize);
      if (threadIdx.x == (C::kMaxWarps - 1) * gpu::kWarpSize) shared_.progress.advance(tiles_done);
    } else {
      __syncthreads();
    }
  }

  static HF_DEVICE int g() { return gpu::lane_index() / 4; }
  static HF_DEVICE int t() { return gpu::lane_index() % 4; }
  HF_DEVICE std::int64_t first_column() const { return params_.split_k.first_column(0, half_); }

  // The warp's part of the GEMM. Rows count from the block's first.
  HF_DEVICE int stream() const { return warp_ % C::kStreams; }
  HF_DEVICE int warp_row() const { return warp_ / C::kStreams * C::kWarpRows; }
  HF_DEVICE bool has_row(int row) const { return row < rows_ && stream() < pre_.streams; }
  HF_DEVICE const float* weights_of(int row) const {
    return pre_.fn.as<float>() + ((first_row_ + row) * pre_.streams + stream()) * pre_.width +
           first_column();
  }

  // The first warps also look after a token each.
  HF_DEVICE bool has_token(std::int64_t first_token) const {
    return warp_ < kTokensPerTile && first_token + warp_ < pre_.tokens;
  }
  HF_DEVICE TokenColumns token_columns(std::int64_t first_token) const {
    return {first_token + warp_, first_column(), columns_};
  }

  HF_DEVICE void start_loading(unsigned tile, std::int64_t first_token) const {
    // That leaves L2 to x_new, which the collapse reads.
    const bool is_last_use = kCollapses && params_.previous.h;
    if (has_token(first_token))
      shared_.stages[tile % C::kStages].start_loading(
          params_.previous, shared_.copies, token_columns(first_token), warp_, is_last_use);
    ptx::cp_async_commit();
  }

  HF_DEVICE void prefetch_weights() const {
    HF_NO_UNROLL
    for (int row = warp_row() + g(); row < warp_row() + C::kWarpRows && has_row(row);
         row += kRowsPerTile) {
      HF_NO_UNROLL
      for (int column = t() * kLaneColumns; column < columns_; column += kChunkColumns)
        ptx::prefetch_l2(weights_of(row) + column);
    }
  }

  HF_DEVICE void initialise(std::int64_t first_token) const {
    if (kCollapses && threadIdx.x == 0) shared_.progress = {};
    // Absent streams and rows keep these zeros.
    HF_NO_UNROLL
    for (unsigned i = threadIdx.x; i < sizeof(shared_.split_sums) / sizeof(float4); i += blockDim.x)
      reinterpret_cast<float4*>(shared_.split_sums)[i] = {};
    if constexpr (C::kAligned) {
      shared_.copies.plan(params_.previous, first_column(), columns_);
      __syncthreads();
      HF_NO_UNROLL
      for (int tile = 0; tile < C::kStages && has_token(first_token); ++tile) {
        if (!params_.previous.comb) shared_.stages[tile].set_identity(warp_);
        if (first_row_ == 0) {
          shared_.copies.rows.read().prefetch(first_token + warp_);
          shared_.copies.weights.read().prefetch(first_token + warp_);
        }
        first_token += params_.results.token_splits * kTokensPerTile;
      }
    }
  }

  HF_DEVICE void project(const Weights& weights, const T* x, bool exists,
                         typename C::SplitSums& split_sums) const {
    const int columns_left = (exists ? columns_ : 0) - t() * kLaneColumns;
    const auto chunk_of_x = [&](int chunk) {
      const int column = chunk * kChunkColumns;
      return gpu::load_run<true>(x + t() * kLaneColumns + column, columns_left - column);
    };
    float dots[C::kRowTiles][4] = {};
    float squares = 0;
    // The warps with the last rows have the least else to do.
    const bool has_squares = first_row_ + warp_row() + C::kWarpRows >= pre_.rows();
    HF_UNROLL
    for (int first = 0; first < C::kChunks; first += C::kBatch) {
      LaneChunk<T> values[C::kBatch];
      HF_UNROLL
      for (int i = 0; i < C::kBatch; ++i) values[i] = chunk_of_x(first + i);
      HF_UNROLL
      for (int i = 0; i < C::kBatch; ++i) weights.multiply_into(dots, first + i, values[i]);
      if (!has_squares) continue;
      HF_UNROLL
      for (const LaneChunk<T>& chunk : values) gpu::add_products(squares, chunk, chunk);
    }
    auto& own = split_sums[stream()];
    if (has_squares) store_squares(own[g()][C::kRows], squares);
    HF_UNROLL
    for (int i = 0; i < 2 * C::kRowTiles; ++i) {
      own[2 * t() + i % 2][warp_row() + i / 2 * kRowsPerTile + g()] =
          // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): as in `run`.
          split_dot(dots[i / 2], i % 2) * shared_.row_scales[warp_].inverse(i / 2);
    }
  }

  // A lane has one vector. The block with the last rows also writes the squares and the zeros.
  HF_DEVICE void store_sums(const typename C::SplitSums& split_sums,
                            std::int64_t first_token) const {
    if (!has_token(first_token)) return;
    const int lane = gpu::unhoisted_lane_index();
    const int entry = min(4 * lane, C::kRows);
    float4 sum{};
    gpu::accumulate<C::kStreams, sizeof(split_sums[0]) / sizeof(float4)>(
        sum, reinterpret_cast<const float4*>(&split_sums[0][warp_][entry]));
    const int index = first_row_ + 4 * lane;
    const float squares = __shfl_sync(gpu::kAllLanes, sum.x, C::kRows / 4);
    if (index == mix_count(pre_.streams)) sum.x = squares;
    if (index + 3 == mix_count(pre_.streams)) sum.w = squares;
    const int stride = sums_stride(pre_.streams);
    float* part =
        params_.results.parts + ((first_token + warp_) * params_.split_k.halves() + half_) * stride;
    if (index < (first_row_ + rows_ < pre_.rows() ? first_row_ + rows_ : stride))
      *reinterpret_cast<float4*>(part + index) = sum;
  }

  const ProjectionParams& params_;
  const PreParams& pre_;
  SharedStorage<C>& shared_;
  int warp_, first_row_, rows_, half_, columns_;
};

template <class C, bool kCollapses>
__global__ void __maxnreg__(C::kRegisters)
    project_kernel(const __grid_constant__ ProjectionParams params) {
  static_assert(C::kStages >= 2 && sizeof(SharedStorage<C>) <= gpu::kPortableSharedBytes);
  extern __shared__ __align__(kAlignment) std::byte memory[];
  Block<C, kCollapses>(params, *reinterpret_cast<SharedStorage<C>*>(memory)).run();
}

template <class C>
void enqueue(ProjectionParams& params, Call& call) {
  const PreParams& pre = params.pre;
  const int multiprocessors = gpu::multiprocessors(call.device());
  const std::int64_t tiles = ceil_div(pre.tokens, kTokensPerTile);
  const auto blocks_per_tile = [&](int rows) {
    return std::int64_t{params.split_k.halves()} * ceil_div(pre.rows(), rows);
  };
  // With few tokens, loading `fn` takes longest, so idle SMs get a share of its rows.
  // Half of them are left to the next kernel.
  params.block_rows = C::kRows;
  while (params.block_rows > 4 &&
         2 * tiles * blocks_per_tile(params.block_rows - 4) <= multiprocessors)
    params.block_rows -= 4;
  params.row_blocks = ceil_div(pre.rows(), params.block_rows);
  const int resident = multiprocessors * (C::kStreams == 2 && C::kRegisters <= 128 ? 2 : 1);
  const std::int64_t tiles_per_block = ceil_div(
      tiles, std::clamp<std::int64_t>(resident / blocks_per_tile(params.block_rows), 1, tiles));
  params.results.token_splits = static_cast<int>(ceil_div(tiles, tiles_per_block));
  const std::int64_t blocks = blocks_per_tile(params.block_rows) * params.results.token_splits;
  int warps = std::max(C::kStreams * ceil_div(params.block_rows, C::kWarpRows), kTokensPerTile);
  // With fewer, the streams stay in L2 anyway.
  constexpr int kLeastTiles = 24;
  const bool collapses = C::kMayCollapse && blocks <= multiprocessors &&
                         pre.streams == C::kStreams && warps == C::kMaxWarps &&
                         params.split_k.groups <= kGroupsAtOnce && tiles_per_block >= kLeastTiles &&
                         pre.tokens <= INT_MAX / 2;
  if (collapses) {
    params.results.tiles_done = call.scratch<int>(blocks);
    params.results.first_left = call.scratch<int>(blocks * kCollapseWarps);
    call.enqueue_zeros({params.results.tiles_done}, blocks, DType::int32);
    warps += kCollapseWarps;
  }
  // One of two sizes, since a kernel's limit above 48 KB is shared by the host's threads.
  const int unused_stages = tiles_per_block == 1 && C::kStreams <= 4 ? C::kStages - 1 : 0;
  gpu::Launch{.blocks = blocks,
              .threads = warps * gpu::kWarpSize,
              .shared_bytes = static_cast<int>(sizeof(SharedStorage<C>) -
                                               unused_stages * sizeof(typename C::Stage))}
      .enqueue(call, collapses ? project_kernel<C, C::kMayCollapse> : project_kernel<C, false>,
               params);
}

}  // namespace

Projected project(const PreParams& pre, const PostParams* previous, SplitK split_k, Call& call) {
  ProjectionParams params{
      .pre = pre,
      .previous = previous == nullptr ? PostParams{pre, {}, pre.x, {}, {}} : *previous,
      .split_k = split_k};
  params.results.parts =
      call.scratch<float>(pre.tokens * split_k.halves() * sums_stride(pre.streams));
  gpu::with_device_type(pre.dtype, [&]<class T>() {
    const auto for_streams = [&]<int N>() {
      if (!is_vectorised(pre)) return enqueue<Config<T, N, false>>(params, call);
      enqueue<Config<T, N, true>>(params, call);
    };
    if (pre.streams <= 2) return for_streams.template operator()<2>();
    with_padded_streams(pre.streams, for_streams);
  });
  return params.results;
}

}  // namespace hyperfuse::mhc::sm80
