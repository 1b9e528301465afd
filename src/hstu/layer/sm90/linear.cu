// A layer's product with SiLU or the residual in its epilogue. The blocks are persistent.
//
// The epilogue would leave the tensor cores idle for a third of the time. So a finished tile is
// only rounded, which halves its registers, and is stored in slices during the next tile's
// mainloop.
#include <algorithm>
#include <functional>

#include "gpu/accumulator.cuh"
#include "gpu/rows.cuh"
#include "gpu/silu.cuh"
#include "gpu/sm90/gemm_mainloop.cuh"
#include "hstu/layer/params.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

using namespace gpu::sm90;
using gpu::GemmTile, gpu::kRun, gpu::kWarpRows, gpu::Run;

constexpr int kPanelColumns = 64;
constexpr int kPanels = GemmTile::kN / kPanelColumns;
constexpr int kSlices = 2 * kPanels;  // Each is 8 of a warp's rows in one panel.
constexpr int kRowLanes = kPanelColumns / kRun;
constexpr int kSliceRuns = 2;  // In each lane.

template <class T, bool kIsTransposed>
struct SharedStorage {
  GemmMainloop<T, false, kIsTransposed> mainloop;
  Tile<kWarpRows, kPanelColumns> panels[kConsumerWarps];
  alignas(kAlignment) std::uint32_t biases[kConsumerWarps][GemmTile::kN / 2];
};

// The tiles go along the rows, so that the blocks which read the same rows of x run together.
struct TileCoord {
  int row, column;

  HF_DEVICE TileCoord(const FusedLinearParams& params, int tile) {
    const int across = ceil_div(params.width, GemmTile::kN);
    row = (tile / across * GemmTile::kCluster + ptx::rank_in_cluster()) * GemmTile::kM;
    column = tile % across * GemmTile::kN;
  }
};

// A warp's 16 rows of the tile before.
template <class T>
class Epilogue {
 public:
  HF_DEVICE Epilogue(const FusedLinearParams& params, Tile<kWarpRows, kPanelColumns>& panel,
                     std::uint32_t* bias)
      : params_(params), panel_(panel), bias_(bias), row_(params.rows) {}

  // Starts to fetch what `take` and the slices will need for the rows there.
  HF_DEVICE void prefetch(int row, int column) const {
    const int lane = gpu::unhoisted_lane_index();
    const int own = column + lane * kRun;
    const bool has_bias = params_.bias && own < params_.width;
    __syncwarp();
    ptx::cp_async(has_bias ? kAlignment : 0, bias_ + lane * kRun / 2,
                  has_bias ? params_.bias.as<T>() + own : params_.x.at<T>(0));
    ptx::cp_async_commit();
    if (!params_.residual || row + lane / 2 >= params_.rows) return;
    HF_UNROLL
    for (int i = 0; i < kPanels / 2; ++i) {
      const int first = column + (2 * i + lane % 2) * kPanelColumns;
      if (first < params_.width) ptx::prefetch_l2(params_.residual.at<T>(row + lane / 2) + first);
    }
  }

  HF_DEVICE void take(const float (&sums)[GemmTile::kN / 2], int row, int column) {
    row_ = row;
    column_ = column;
    load_residuals(0);
    ptx::cp_async_wait<0>();
    __syncwarp();
    const std::uint32_t* bias = bias_ + gpu::unhoisted_lane_index() % 4;
    HF_UNROLL
    for (int i = 0; i < GemmTile::kN / 4; ++i) {
      const std::uint32_t pair = bias[i / 2 * 4];
      rounded_[i / 4][i % 4] = gpu::pack<T>(sums[2 * i] + gpu::unpack<T>(pair, 0),
                                            sums[2 * i + 1] + gpu::unpack<T>(pair, 1));
    }
  }

  HF_DEVICE void store_slice(int slice) {
    if (slice % 2 == 0) stage_panel(slice / 2);
    HF_UNROLL
    for (int run = 0; run < kSliceRuns; ++run) {
      const Place at = place_of(slice, run);
      const auto* staged = static_cast<const T*>(
          panel_.unit(at.row - row_, gpu::unhoisted_lane_index() % kRowLanes));
      store_run(gpu::load<kRun>(staged), residuals_[run], at);
    }
    if (slice + 1 < kSlices) load_residuals(slice + 1);
  }

 private:
  struct Place {
    int row, column;
    bool exists;
  };

  HF_DEVICE Place place_of(int slice, int run) const {
    const int lane = gpu::unhoisted_lane_index();
    const int row =
        row_ + (slice % 2 * kSliceRuns + run) * (gpu::kWarpSize / kRowLanes) + lane / kRowLanes;
    const int column = column_ + slice / 2 * kPanelColumns + lane % kRowLanes * kRun;
    return {row, column, row < params_.rows && column < params_.width};
  }

  // A slice ahead, since even L2 takes longer to answer than a step lasts.
  HF_DEVICE void load_residuals(int slice) {
    if (!params_.residual) return;
    HF_UNROLL
    for (int run = 0; run < kSliceRuns; ++run) {
      const Place at = place_of(slice, run);
      residuals_[run] = gpu::load_if<kRun>(at.exists, params_.residual.at<T>(at.row) + at.column);
    }
  }

  // Shared memory turns the accumulator's layout into whole lines.
  HF_DEVICE void stage_panel(int wanted) {
    constexpr int kBlocks = kPanelColumns / kMmaK;
    __syncwarp();
    HF_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel != wanted) continue;
      HF_UNROLL
      for (int block = 0; block < kBlocks; ++block)
        ptx::stmatrix(panel_.block_address(0, block * kMmaK), rounded_[panel * kBlocks + block]);
    }
    __syncwarp();
  }

  // Each result is rounded as a pass of its own would round it.
  HF_DEVICE void store_run(Run<T> product, const Run<T>& residual, Place at) const {
    const auto [row, column, exists] = at;
    float values[kRun];
    if (params_.residual) {
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = residual[i] + product[i];
      product = Run<T>::rounded(values);
    }
    gpu::store_if(exists && column < params_.out_width, params_.out.at<T>(row) + column, product);
    if (!params_.activated || column < params_.first_activated) return;
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] = gpu::Silu<float>(product[i], 0).value;
    gpu::store_if(exists, params_.activated.at<T>(row) + (column - params_.first_activated),
                  Run<T>::rounded(values));
  }

  const FusedLinearParams& params_;
  Tile<kWarpRows, kPanelColumns>& panel_;
  std::uint32_t* bias_;
  int row_, column_ = 0;  // At first no row exists.
  std::uint32_t rounded_[GemmTile::kN / kMmaK][4] = {};
  Run<T> residuals_[kSliceRuns] = {};
};

template <class T, bool kIsTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    linear_kernel(const __grid_constant__ GemmOperands operands,
                  const __grid_constant__ FusedLinearParams params, const int tiles) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<T, kIsTransposed>*>(memory);
  const auto clusters = static_cast<int>(gridDim.x / GemmTile::kCluster);
  const int steps = ceil_div(params.depth, GemmTile::kK);
  const auto producer = [&] {
    unsigned number = 0;
    for (int tile = ptx::cluster_index(); tile < tiles; tile += clusters) {
      const TileCoord at(params, tile);
      HF_NO_UNROLL
      for (int step = 0; step < steps; ++step)
        shared.mainloop.load(number++, operands, at.row, at.column, step * GemmTile::kK);
    }
  };
  shared.mainloop.run(producer, [&](int warp) {
    Epilogue<T> epilogue(params, shared.panels[warp], shared.biases[warp]);
    float sums[GemmTile::kN / 2] = {};
    unsigned number = 0;
    HF_NO_UNROLL
    for (int tile = ptx::cluster_index(); tile < tiles; tile += clusters) {
      const TileCoord at(params, tile);
      epilogue.prefetch(at.row + warp * kWarpRows, at.column);
      int slice = 0;
      HF_NO_UNROLL
      for (int step = 0; step < steps; ++step) {
        shared.mainloop.multiply(number++, sums, warp / 4, step == 0);
        // The slices are spread evenly over the steps.
        HF_NO_UNROLL
        while (slice * steps < (step + 1) * kSlices) epilogue.store_slice(slice++);
      }
      shared.mainloop.finish(number - 1, sums);
      epilogue.take(sums, at.row + warp * kWarpRows, at.column);
    }
    HF_NO_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) epilogue.store_slice(slice);
  });
}

template <class T, bool kIsTransposed>
void launch(const FusedLinearParams& params, void* stream) {
  static_assert(sizeof(SharedStorage<T, kIsTransposed>) <= kMaxSharedBytes);
  const GemmOperands operands{
      gpu::make_matrix_map(params.x, params.rows, params.depth, kWarpgroupRows),
      gpu::make_matrix_map(params.weight, kIsTransposed ? params.depth : params.width,
                           kIsTransposed ? params.width : params.depth, kWarpgroupRows)};
  const auto tiles = static_cast<int>(GemmTile::count(params.rows, params.width));
  const int clusters =
      std::min(tiles, gpu::current_device_info().multiprocessors / GemmTile::kCluster);
  gpu::Launch{.blocks = std::int64_t{clusters} * GemmTile::kCluster,
              .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage<T, kIsTransposed>),
              .cluster_blocks = GemmTile::kCluster}
      .now(stream, linear_kernel<T, kIsTransposed>, operands, params, tiles);
}

}  // namespace

void run(const FusedLinearParams& params, Call& call) {
  gpu::with_16_bit_type(params.dtype, [&]<class T>() {
    call.enqueue(
        std::bind_front(params.is_weight_transposed ? launch<T, true> : launch<T, false>, params));
  });
}

}  // namespace hyperfuse::hstu::sm90
