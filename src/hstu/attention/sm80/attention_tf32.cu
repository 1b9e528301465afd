// The pipeline and GEMMs of hstu/attention/gpu/tf32_mainloop.cuh with mma.sync, for any GPU.
#include "hstu/attention/gpu/tf32_mainloop.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

using gpu::sm80::accumulator, tf32::InTurn, tf32::kBlockN, tf32::kElements, tf32::kStep;

template <int kHeadDim, bool kIsBackward>
struct SharedStorage : tf32::Shape<kHeadDim, kIsBackward, 64> {
  using Shape = tf32::Shape<kHeadDim, kIsBackward, 64>;
  using Shape::kMOperands, Shape::kSteps;
  static constexpr int kMostBytes = gpu::kPortableSharedBytes;
  static constexpr int kBlockThreads = Shape::kThreads;
  static constexpr int kGemmRows = kWarpRows;
  // With one stage, the multiprocessor's other block works during the loads.
  static constexpr int kStages = kHeadDim == 128 ? 1 : 2;
  static constexpr int kResidentBlocks = kHeadDim == 128 || kIsBackward ? 2 : 3;
  static constexpr bool kKeepsM = kHeadDim < 128 || !kIsBackward;
  static constexpr int kFragments = Shape::kColumns / kStep;  // Of an operand of M.
  // In the PV GEMM a lane loads this many neighbouring columns at once, each for another mma.
  static constexpr int kRun = smaller(kHeadDim / 8, tf32::kUnit);

  using KeptM = std::uint32_t[kKeepsM ? kMOperands * kFragments : 1][4];
  using NRows = gpu::sm80::Tile<float, kBlockN, Shape::kColumns>;

  gpu::sm80::Tile<float, Shape::kBlockM, Shape::kColumns> m[kMOperands];
  NRows n[kStages][2];

  template <Pass kPass>
  HF_DEVICE void run(const tf32::WorkTile<kPass>& work) {
    auto block_range = work.template block_range<Shape::kBlockM>();
    NTile next{};
    const auto load_next = [&](int stage) {
      next = block_range.next();
      HF_UNROLL
      for (int i = 0; i < 2; ++i)
        InTurn<Shape, kBlockN>().load(n[stage][i], work.n_source(i, next));
      ptx::cp_async_commit();
    };
    HF_UNROLL
    for (int i = 0; i < kMOperands; ++i)
      InTurn<Shape, Shape::kBlockM>().load(m[i], work.m_source(i));
    load_next(0);
    ptx::cp_async_wait<0>();
    HF_UNROLL
    for (auto& tile : m) InTurn<Shape, Shape::kBlockM>().round(tile);
    KeptM kept = {};
    if constexpr (kKeepsM) {
      __syncthreads();
      HF_UNROLL
      for (int i = 0; i < kMOperands * kFragments; ++i) load_m(kept[i], i);
    }
    tf32::Consumer<SharedStorage, kPass> consumer(work);
    HF_NO_UNROLL
    for (int stage = 0;; stage = (stage + 1) % kStages) {
      ptx::cp_async_wait<0>();
      HF_UNROLL
      for (NRows& rows : n[stage]) InTurn<Shape, kBlockN>().round(rows);
      __syncthreads();
      const NTile tile = next;
      if (kStages == 2 && !tile.is_last) load_next(1 - stage);
      if (consumer.is_seen(tile)) consumer.add_tile(tile, Gemms{*this, kept, stage});
      if (tile.is_last) break;
      if constexpr (kStages == 1) {
        __syncthreads();
        load_next(0);
      }
    }
    consumer.finish();
  }

  struct Gemms {
    const SharedStorage& shared;
    KeptM& kept;
    int stage;

    HF_DEVICE void gemm_qk(float (&products)[kMOperands][kElements], int head) const {
      // The lanes name the rows so that each B operand lands in neighbouring registers.
      const int lane = gpu::lane_index();
      const int lane_row = lane / 16 * 8 + lane % 8;
      HF_UNROLL
      for (int i = 0; i < kSteps * kMOperands; ++i) {
        const int operand = i % kMOperands;
        const int fragment = head * kSteps + i / kMOperands;
        std::uint32_t (&a)[4] = kept[kKeepsM ? operand * kFragments + fragment : 0];
        if (!kKeepsM) shared.load_m(a, operand * kFragments + fragment);
        const int column = fragment * kStep + lane / 8 % 2 * tf32::kUnit;
        HF_UNROLL
        for (int row = 0; row < kBlockN; row += 16) {
          std::uint32_t b[4];
          ptx::ldmatrix(
              b, __cvta_generic_to_shared(&shared.n[stage][operand].rows[row + lane_row][column]));
          ptx::mma_tf32(accumulator(products[operand], row / 8), a, b[0], b[1]);
          ptx::mma_tf32(accumulator(products[operand], row / 8 + 1), a, b[2], b[3]);
        }
      }
    }

    template <Pass kPass>
    HF_DEVICE void gemm_pv(Accumulators<float, kPass, kHeadDim>& sums, const float (&p)[kElements],
                           const float (&ds)[kElements], int head) const {
      if constexpr (has_pv_gemm(kPass)) add_rows(sums.pv, p, shared.n[stage][1], head);
      if constexpr (has_ds_gemm(kPass)) add_rows(sums.dqk, ds, shared.n[stage][0], head);
    }
  };

  // A run of neighbouring columns is the same element of kRun accumulators.
  static HF_DEVICE void store(const float (&sums)[kHeadDim / 2], const float (&factors)[2],
                              const LaneRows<float>& rows, OutputRows result) {
    const bool has_runs =
        rows.width % kRun == 0 && result.is_aligned_to(kRun * sizeof(float), sizeof(float));
    HF_UNROLL
    for (int run = 0; run < kHeadDim / 2 / kRun; ++run) {
      const int first = run / 4 * 4 * kRun + run % 4;
      const int half = half_of(first);
      const int column = (run / 4 * 8 + first_lane_column() + run % 2) * kRun;
      const int left = 8 * half < rows.rows_left ? rows.width - column : 0;
      float* target = rows.first + half * rows.to_second + column;
      float values[kRun];
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = factors[half] * sums[first + 4 * i];
      gpu::store_if(has_runs && left > 0, target, gpu::Vector<float, kRun>::rounded(values));
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (!has_runs && i < left) target[i] = values[i];
      }
    }
  }

 private:
  HF_DEVICE void load_m(std::uint32_t (&words)[4], int i) const {
    m[i / kFragments].load_block(words, tf32::warp_row(), i % kFragments * kStep);
  }

  static HF_DEVICE void add_rows(float (&sums)[kHeadDim / 2], const float (&factors)[kElements],
                                 const NRows& tile, int head) {
    HF_UNROLL
    for (int step = 0; step < kBlockN / kStep; ++step) {
      std::uint32_t a[4];
      tf32::round_factors(a, factors, step);
      HF_UNROLL
      for (int column = 0; column < kHeadDim; column += 8 * kRun) {
        const auto run_of = [&](int odd) {
          return gpu::load<kRun>(&tile.rows[step * kStep + first_lane_column() + odd]
                                           [head * kHeadDim + column + first_lane_row() * kRun]);
        };
        const gpu::Vector<float, kRun> runs[2] = {run_of(0), run_of(1)};
        HF_UNROLL
        for (int i = 0; i < kRun; ++i) {
          ptx::mma_tf32(accumulator(sums, column / 8 + i), a, __float_as_uint(runs[0][i]),
                        __float_as_uint(runs[1][i]));
        }
      }
    }
  }
};

}  // namespace

void attend_in_tf32(const AttentionParams& checked, Call& call) {
  tf32::attend<SharedStorage, 8>(checked, call);
}

}  // namespace hyperfuse::hstu::sm80
