// The loads and GEMMs of hstu/attention/gpu/tf32_mainloop.cuh with wgmma, in two warpgroups.
//
// In tf32, wgmma reads both operands along the summed axis. So the threads that round an N tile
// also write it transposed, for the PV GEMMs.
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tile.cuh"
#include "hstu/attention/gpu/tf32_mainloop.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

using gpu::sm90::kWarpgroupRows, tf32::kBlockN, tf32::kElements, tf32::kStep, tf32::kUnit;

// A value takes two of a Tile's 16-bit columns.
template <int kRows, int kColumns>
using Tile = gpu::sm90::Tile<kRows, 2 * kColumns>;

// 4 x 4 values that one thread loads and transposes: a unit of the even or of the odd rows of a
// step.
struct Square {
  static constexpr int kInColumn = kBlockN / kUnit;

  int operand, unit;
  int number;  // Its unit in the transposed rows.

  // Eight lanes have eight units. Their numbers vary so that neither tile has bank conflicts.
  HF_DEVICE Square(unsigned index, unsigned units)
      : operand(static_cast<int>(index / (kInColumn * units))),
        unit(static_cast<int>(index / (8 * kInColumn) * 8 % units + index % 8)),
        number(static_cast<int>(index / 8 % kInColumn ^ index % 8 / 2)) {}

  HF_DEVICE int first_row() const { return number / 2 * kStep + number % 2; }
};

template <int kHeadDim, bool kIsBackward>
struct SharedStorage : tf32::Shape<kHeadDim, kIsBackward, gpu::sm90::kBlockM> {
  using Shape = tf32::Shape<kHeadDim, kIsBackward, gpu::sm90::kBlockM>;
  using Shape::kColumns, Shape::kMOperands, Shape::kThreads, Shape::kUnits;
  static constexpr int kMostBytes = gpu::sm90::kMaxSharedBytes;
  static constexpr int kGemmRows = kWarpgroupRows;
  static constexpr int kStages = 2;
  static constexpr int kTransposedStages = kHeadDim == 128 && kIsBackward ? 1 : 2;
  static constexpr int kResidentBlocks = kHeadDim == 128 || kIsBackward ? 1 : 2;
  static constexpr int kSquares = 2 * Square::kInColumn * kUnits / kThreads;  // Of a thread.

  using KeptM = std::byte;  // Nothing.
  using MTile = Tile<Shape::kBlockM, kColumns>;
  using NTile = Tile<kBlockN, kColumns>;
  using Transposed = Tile<kColumns, kBlockN>;

  MTile m[kMOperands];
  NTile n[kStages][2];
  Transposed transposed[kTransposedStages][kMOperands];

  HF_DEVICE void keep_m(KeptM& /*kept*/) const {}

  HF_DEVICE void load_n(int stage, const tf32::Source& first, const tf32::Source& second) {
    for_squares([&](Square square) {
      const auto load = [&](const tf32::Source& source) {
        source.load<kHeadDim, kUnit>(square.unit, square.first_row(), 2, [&](int row) {
          return n[stage][square.operand].unit(row, square.unit);
        });
      };
      square.operand == 0 ? load(first) : load(second);
    });
  }

  template <Pass kPass>
  HF_DEVICE void publish_n(int stage) {
    if constexpr (kTransposedStages == 1) __syncthreads();
    for_squares([&](Square square) {
      uint4 rows[kUnit];
      HF_UNROLL
      for (int i = 0; i < kUnit; ++i) {
        void* unit = n[stage][square.operand].unit(square.first_row() + 2 * i, square.unit);
        rows[i] = tf32::rounded_unit(unit);
        if (square.operand < kMOperands) *static_cast<uint4*>(unit) = rows[i];
      }
      if (!(square.operand == 0 ? has_ds_gemm(kPass) : has_pv_gemm(kPass))) return;
      Transposed& target = transposed[stage % kTransposedStages][square.operand % kMOperands];
      const auto write = [&](int column, unsigned uint4::* member) {
        *static_cast<uint4*>(target.unit(kUnit * square.unit + column, square.number)) = {
            rows[0].*member, rows[1].*member, rows[2].*member, rows[3].*member};
      };
      write(0, &uint4::x);
      write(1, &uint4::y);
      write(2, &uint4::z);
      write(3, &uint4::w);
    });
    ptx::fence_async_proxy();
    __syncthreads();
  }

  HF_DEVICE void gemm_qk(float (&products)[kMOperands][kElements], KeptM& /*kept*/, int stage,
                         int head) const {
    const int first_row = gpu::warp_index() / 4 * kWarpgroupRows;
    ptx::fence_operand(products);
    ptx::wgmma_fence();
    HF_UNROLL
    for (int i = 0; i < Shape::kSteps * kMOperands; ++i) {
      const int operand = i % kMOperands;
      const int column = 2 * (head * kHeadDim + i / kMOperands * kStep);
      ptx::wgmma_tf32(products[operand], MTile::at_column(m[operand].descriptor(first_row), column),
                      NTile::at_column(n[stage][operand].descriptor(), column), i >= kMOperands);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::fence_operand(products);
  }

  template <Pass kPass>
  HF_DEVICE void gemm_pv(Accumulators<float, kPass, kHeadDim>& sums, const float (&p)[kElements],
                         const float (&ds)[kElements], int stage, int head) const {
    constexpr int kSteps = kBlockN / kStep;
    std::uint32_t factors[2][kSteps][4];
    const auto for_gemms = [&](auto body) {
      if constexpr (has_pv_gemm(kPass)) body(sums.pv, p, 1);
      if constexpr (has_ds_gemm(kPass)) body(sums.dqk, ds, 0);
    };
    for_gemms([&](auto& sum, const auto& given, int operand) {
      HF_UNROLL
      for (int step = 0; step < kSteps; ++step)
        tf32::round_factors(factors[operand][step], given, step);
      ptx::fence_operand(factors[operand]);
      ptx::fence_operand(sum);
    });
    ptx::wgmma_fence();
    for_gemms([&](auto& sum, const auto& /*given*/, int operand) {
      const std::uint64_t rows =
          transposed[stage % kTransposedStages][operand % kMOperands].descriptor(head * kHeadDim);
      HF_UNROLL
      for (int step = 0; step < kSteps; ++step)
        ptx::wgmma_tf32(sum, factors[operand][step], Transposed::at_column(rows, 2 * step * kStep),
                        true);
    });
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    for_gemms([](auto& sum, const auto& /*given*/, int /*operand*/) { ptx::fence_operand(sum); });
  }

  static HF_DEVICE void store(const float (&sums)[kHeadDim / 2], const float (&factors)[2],
                              const LaneRows<float>& rows, OutputRows result) {
    store_rows(sums, factors, rows, result);
  }

 private:
  static HF_DEVICE void for_squares(const auto& body) {
    HF_UNROLL
    for (int i = 0; i < kSquares; ++i)
      body(Square(gpu::unhoisted_thread_index() % kThreads + i * kThreads, kUnits));
  }
};

}  // namespace

void attend_in_tf32(const AttentionParams& checked, Call& call) {
  tf32::attend<SharedStorage, 32>(checked, call);
}

}  // namespace hyperfuse::hstu::sm90
