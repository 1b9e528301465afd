// The mainloop of a large 16-bit GEMM. A block computes 128 x 256 of the result, 64 rows in each
// consumer. The two blocks of a cluster have the same columns, so each loads half of B for both.
#pragma once

#include "gpu/gemm_tile.hpp"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tile.cuh"

namespace hyperfuse::gpu::sm90 {

static_assert(GemmTile::kM == kBlockM && GemmTile::kK == kWarpgroupRows);

// From `make_matrix_map`, with tiles of 64 rows.
struct GemmOperands {
  CUtensorMap a, b;
};

// It lives in shared memory. A transposed operand is stored as [K, M] or [K, N]. `number` counts
// the steps along K over all of a block's tiles.
template <class T, bool kIsATransposed, bool kIsBTransposed>
class GemmMainloop {
 public:
  using Box = Tile<kWarpgroupRows, GemmTile::kK>;
  using Accumulator = float[GemmTile::kN / 2];

  // Every thread of the cluster calls it. One thread runs `producer`, and each consumer warp
  // `consumer(warp)`.
  HF_DEVICE void run(auto producer, auto consumer) {
    constexpr int kProducerRegisters = 24;
    const int warp = warp_index();
    if (warp == 0 && ptx::elect_one()) {
      ptx::init_all(full_, 1);
      ptx::init_all(empty_, GemmTile::kCluster * kConsumerWarps * ptx::kWarpArrivals);
    }
    ptx::fence_barrier_init();
    __syncwarp();
    ptx::cluster_sync();
    ptx::pdl_wait_and_trigger();
    if (warp < kConsumerWarps) {
      ptx::warpgroup_reg_alloc<(kRegistersOfWarpgroups - kProducerRegisters) / kConsumers>();
      consumer(warp);
      ptx::cluster_sync();  // The other block may still signal this one's barriers.
    } else {
      ptx::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp == kConsumerWarps && ptx::elect_one()) producer();
      __syncwarp();
      ptx::cluster_sync();
    }
  }

  // Fills a stage for the tile at row `m` and column `n`, from `k` on.
  HF_DEVICE void load(unsigned number, const GemmOperands& operands, int m, int n, int k) {
    constexpr int kOwnBoxes = kBoxesOfB / GemmTile::kCluster;
    Stage& stage = stages_[number % kStages];
    ptx::Barrier& full = full_[number % kStages];
    empty_[number % kStages].wait(number / kStages - 1);
    full.arrive_and_expect_tx(sizeof(Stage));
    HF_UNROLL
    for (int box = 0; box < kConsumers; ++box) {
      ptx::tma_load(&stage.a[box], operands.a, box_at<kIsATransposed>(m, box, k).axes, full);
    }
    HF_UNROLL
    for (int i = 0; i < kOwnBoxes; ++i) {
      const int box = ptx::rank_in_cluster() * kOwnBoxes + i;
      ptx::tma_load_multicast(&stage.b[box], operands.b, box_at<kIsBTransposed>(n, box, k).axes,
                              full, (1U << GemmTile::kCluster) - 1);
    }
  }

  // Issues one stage's products, and frees the stage before it unless this is the tile's first.
  HF_DEVICE void multiply(unsigned number, Accumulator& sums, int warpgroup, bool is_first) {
    const Stage& stage = stages_[number % kStages];
    full_[number % kStages].wait(number / kStages);
    const std::uint64_t a = descriptor_of(stage.a[warpgroup]);
    const std::uint64_t b = descriptor_of(stage.b[0]);
    ptx::wgmma_fence();
    HF_UNROLL
    for (int k = 0; k < GemmTile::kK; k += kMmaK) {
      ptx::wgmma<T, kIsBTransposed, kIsATransposed>(sums, at_k<kIsATransposed>(a, k),
                                                    at_k<kIsBTransposed>(b, k), k > 0 || !is_first);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (!is_first) release(number - 1);
  }

  // Waits for the tile's last products, which were those of step `number`.
  HF_DEVICE void finish(unsigned number, Accumulator& sums) {
    ptx::wgmma_wait<0>();
    ptx::fence_operand(sums);
    release(number);
  }

  // Valid from that step's `multiply` until the next.
  HF_DEVICE Box& a(unsigned number, int warpgroup) {
    return stages_[number % kStages].a[warpgroup];
  }

 private:
  static constexpr int kStages = 4;
  static constexpr int kBoxesOfB = GemmTile::kN / kWarpgroupRows;

  struct Stage {
    Box a[kConsumers], b[kBoxesOfB];
  };

  // In a cluster an address's high bits are the block's rank, which would change the stride.
  static HF_DEVICE std::uint64_t descriptor_of(const Box& box) {
    constexpr std::uint32_t kWithinBlock = 0x3FFFF;
    return ptx::matrix_descriptor<Box::kRowBytes>(ptx::shared_address(&box) & kWithinBlock,
                                                  sizeof(Box));
  }

  template <bool kIsTransposed>
  static HF_DEVICE TileCoordinates box_at(int first, int box, int k) {
    const int place = first + box * kWarpgroupRows;
    return {{kIsTransposed ? place : k, kIsTransposed ? k : place}};
  }

  template <bool kIsTransposed>
  static HF_DEVICE std::uint64_t at_k(std::uint64_t descriptor, int k) {
    return kIsTransposed ? Box::at_row(descriptor, k) : Box::at_column(descriptor, k);
  }

  HF_DEVICE void release(unsigned number) {
    empty_[number % kStages].template arrive_in_cluster_for_warp<GemmTile::kCluster>();
  }

  Stage stages_[kStages];
  ptx::Barrier full_[kStages], empty_[kStages];
};

}  // namespace hyperfuse::gpu::sm90
