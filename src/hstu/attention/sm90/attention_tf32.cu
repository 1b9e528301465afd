// The pipeline and GEMMs of hstu/attention/gpu/tf32_mainloop.cuh with wgmma.
//
// In tf32, wgmma reads both operands along the summed axis. So a producer warpgroup loads and
// rounds each N tile for the QK GEMMs, and then writes it transposed for the PV GEMMs of two
// consumers.
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tile.cuh"
#include "hstu/attention/gpu/tf32_mainloop.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

using gpu::sm90::kConsumerWarps, gpu::sm90::kWarpgroupRows, gpu::sm90::kWarpgroupThreads,
    gpu::sm90::Pipeline, tf32::kBlockN, tf32::kElements, tf32::kStep, tf32::kUnit;

constexpr int kConsumersBarrier = 1;
constexpr int kProducerRegisters = 56;
constexpr int kAhead = 2;  // The N tiles whose copies are in flight.

// A value takes two of a Tile's 16-bit columns.
template <int kRows, int kColumns>
using Tile = gpu::sm90::Tile<kRows, 2 * kColumns>;

// 4 x 4 values that one thread loads and transposes: a unit of the even or of the odd rows of a
// step.
struct Square {
  static constexpr int kInColumn = kBlockN / kUnit;

  int unit;
  int number;  // Its unit in the transposed rows.

  // Eight lanes have eight units. Their numbers vary so that neither tile has bank conflicts.
  HF_DEVICE explicit Square(unsigned index)
      : unit(static_cast<int>(index / (8 * kInColumn) * 8 + index % 8)),
        number(static_cast<int>(index / 8 % kInColumn ^ index % 8 / 2)) {}

  HF_DEVICE int row(int i) const { return number / 2 * kStep + number % 2 + 2 * i; }
};

template <int kHeadDim, bool kIsBackward>
struct SharedStorage : tf32::Shape<kHeadDim, kIsBackward, gpu::sm90::kBlockM> {
  using Shape = tf32::Shape<kHeadDim, kIsBackward, gpu::sm90::kBlockM>;
  using Shape::kColumns, Shape::kMOperands;
  static constexpr int kMostBytes = gpu::sm90::kMaxSharedBytes;
  static constexpr int kBlockThreads = gpu::sm90::kThreads;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kGemmRows = kWarpgroupRows;
  static constexpr int kWidestStages = kIsBackward ? 2 : 3;
  static constexpr int kStages = kHeadDim < 128 ? 4 : kWidestStages;
  static constexpr int kTransposedStages = kHeadDim == 128 && kIsBackward ? 1 : 3;

  using MRows = Tile<Shape::kBlockM, kColumns>;
  using NRows = Tile<kBlockN, kColumns>;
  using Transposed = Tile<kColumns, kBlockN>;

  MRows m[kMOperands];
  NRows n[kStages][2];
  Transposed transposed[kTransposedStages][kMOperands];
  NTile tiles[kStages];  // Published with `n`.
  Pipeline<kStages> pipeline_n;
  Pipeline<kTransposedStages> pipeline_transposed;

  template <Pass kPass>
  HF_DEVICE void run(const tf32::WorkTile<kPass>& work) {
    if (threadIdx.x == 0) {
      constexpr int kArrivals = kWarpgroupThreads / gpu::kWarpSize * ptx::kWarpArrivals;
      pipeline_n.init(kArrivals);
      pipeline_transposed.init(kArrivals);
    }
    __syncthreads();
    if (const int warp = gpu::warp_index(); warp < kConsumerWarps) {
      ptx::warpgroup_reg_alloc<(gpu::sm90::kRegistersOfWarpgroups - kProducerRegisters) / 2>();
      consume(work, warp / 4 * kWarpgroupRows);
    } else {
      ptx::warpgroup_reg_dealloc<kProducerRegisters>();
      produce(work);
    }
  }

  static HF_DEVICE void store(const float (&sums)[kHeadDim / 2], const float (&factors)[2],
                              const LaneRows<float>& rows, OutputRows result) {
    store_rows(sums, factors, rows, result);
  }

 private:
  // Calls body(operand, square) for each of the thread's.
  static HF_DEVICE void for_squares(const auto& body) {
    constexpr int kSquares = Square::kInColumn * Shape::kUnits / kWarpgroupThreads;
    const unsigned thread = gpu::unhoisted_thread_index() % kWarpgroupThreads;
    HF_UNROLL
    for (int i = 0; i < 2 * kSquares; ++i)
      body(i / kSquares, Square(thread + i % kSquares * kWarpgroupThreads));
  }

  template <Pass kPass>
  HF_DEVICE void produce(const tf32::WorkTile<kPass>& work) {
    auto block_range = work.template block_range<Shape::kBlockM>();
    int count = INT_MAX;  // Of the tiles, once the last is known.
    HF_NO_UNROLL
    for (int i = -kAhead; i < count; ++i) {
      ptx::cp_async_wait<kAhead - 1>();
      if (i >= 0) publish<kPass>(i);
      if (const unsigned next = i + kAhead; i + kAhead < count) {
        const NTile tile = block_range.next();
        if (tile.is_last) count = i + kAhead + 1;
        pipeline_n.producer_acquire(next);
        if (threadIdx.x % kWarpgroupThreads == 0) tiles[next % kStages] = tile;
        const tf32::Source sources[] = {work.n_source(0, tile), work.n_source(1, tile)};
        for_squares([&](int operand, Square square) {
          sources[operand].template load<kHeadDim, kUnit>(
              square.unit, square.row(0), 2,
              [&](int row) { return n[next % kStages][operand].unit(row, square.unit); });
        });
      }
      ptx::cp_async_commit();
    }
  }

  template <Pass kPass>
  HF_DEVICE void publish(unsigned number) {
    NRows(&rows)[2] = n[number % kStages];
    for_squares([&](int operand, Square square) {
      if (operand >= kMOperands) return;
      uint4 units[kUnit];
      HF_UNROLL
      for (int i = 0; i < kUnit; ++i)
        units[i] = tf32::rounded_unit(rows[operand].unit(square.row(i), square.unit));
      HF_UNROLL
      for (int i = 0; i < kUnit; ++i)
        *static_cast<uint4*>(rows[operand].unit(square.row(i), square.unit)) = units[i];
    });
    ptx::fence_async_proxy();
    pipeline_n.full_barrier(number).arrive_for_warp();

    pipeline_transposed.producer_acquire(number);
    for_squares([&](int operand, Square square) {
      if (!(operand == 0 ? has_ds_gemm(kPass) : has_pv_gemm(kPass))) return;
      uint4 units[kUnit];
      HF_UNROLL
      for (int i = 0; i < kUnit; ++i) {
        const void* unit = rows[operand].unit(square.row(i), square.unit);
        units[i] = kIsBackward ? *static_cast<const uint4*>(unit) : tf32::rounded_unit(unit);
      }
      const auto write = [&](int column, unsigned uint4::* member) {
        *static_cast<uint4*>(
            transposed_of(number, operand).unit(kUnit * square.unit + column, square.number)) = {
            units[0].*member, units[1].*member, units[2].*member, units[3].*member};
      };
      write(0, &uint4::x);
      write(1, &uint4::y);
      write(2, &uint4::z);
      write(3, &uint4::w);
    });
    ptx::fence_async_proxy();
    pipeline_transposed.full_barrier(number).arrive_for_warp();
  }

  HF_DEVICE Transposed& transposed_of(unsigned number, int operand) {
    return transposed[number % kTransposedStages][operand % kMOperands];
  }

  template <Pass kPass>
  HF_DEVICE void consume(const tf32::WorkTile<kPass>& work, int first_row) {
    const tf32::InTurn<Shape, Shape::kBlockM> in_turn;
    HF_UNROLL
    for (int i = 0; i < kMOperands; ++i) in_turn.load(m[i], work.m_source(i));
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    HF_UNROLL
    for (MRows& rows : m) in_turn.round(rows);
    ptx::fence_async_proxy();
    ptx::named_barrier_sync(kConsumersBarrier, Shape::kThreads);

    tf32::Consumer<SharedStorage, kPass> consumer(work);
    bool is_last = false;
    HF_NO_UNROLL
    for (unsigned number = 0; !is_last; ++number) {
      pipeline_n.consumer_wait(number);
      const NTile tile = tiles[number % kStages];
      is_last = gpu::warp_any(tile.is_last);
      const bool is_seen = consumer.is_seen(tile);
      if (is_seen) {
        consumer.add_tile(tile, Gemms{*this, number, first_row});
      } else {
        pipeline_transposed.consumer_wait(number);
      }
      if (Shape::kHeads > 1 || !is_seen) pipeline_n.consumer_release(number);
      pipeline_transposed.consumer_release(number);
    }
    consumer.finish();
  }

  struct Gemms {
    SharedStorage& shared;
    unsigned number;
    int first_row;

    HF_DEVICE void gemm_qk(float (&products)[kMOperands][kElements], int head) const {
      std::uint64_t m_rows = shared.m[0].descriptor(first_row);
      ptx::fence_operand(m_rows);  // Hoisting each step's descriptor would cost registers.
      const std::uint64_t n_rows = shared.n[number % kStages][0].descriptor();
      ptx::fence_operand(products);
      ptx::wgmma_fence();
      HF_UNROLL
      for (int i = 0; i < Shape::kSteps * kMOperands; ++i) {
        const int operand = i % kMOperands;
        const int column = 2 * (head * kHeadDim + i / kMOperands * kStep);
        ptx::wgmma_tf32(products[operand],
                        MRows::at_column(ptx::advanced(m_rows, operand * sizeof(MRows)), column),
                        NRows::at_column(ptx::advanced(n_rows, operand * sizeof(NRows)), column),
                        i >= kMOperands);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::fence_operand(products);
      if constexpr (Shape::kHeads == 1) shared.pipeline_n.consumer_release(number);
    }

    template <Pass kPass>
    HF_DEVICE void gemm_pv(Accumulators<float, kPass, kHeadDim>& sums, const float (&p)[kElements],
                           const float (&ds)[kElements], int head) const {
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
      if (head == 0) shared.pipeline_transposed.consumer_wait(number);
      ptx::wgmma_fence();
      for_gemms([&](auto& sum, const auto& /*given*/, int operand) {
        const std::uint64_t rows =
            shared.transposed_of(number, operand).descriptor(head * kHeadDim);
        HF_UNROLL
        for (int step = 0; step < kSteps; ++step)
          ptx::wgmma_tf32(sum, factors[operand][step],
                          Transposed::at_column(rows, 2 * step * kStep), true);
      });
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      for_gemms([](auto& sum, const auto& /*given*/, int /*operand*/) { ptx::fence_operand(sum); });
    }
  };
};

}  // namespace

void attend_in_tf32(const AttentionParams& checked, Call& call) {
  tf32::attend<SharedStorage, 32>(checked, call);
}

}  // namespace hyperfuse::hstu::sm90
