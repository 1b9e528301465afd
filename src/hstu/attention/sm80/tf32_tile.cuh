// A shared-memory tile of several heads side by side, rounded to tf32, and a warp's GEMMs on one
// head.
#pragma once

#include "gpu/sm80/tile.cuh"
#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu::sm80 {

inline constexpr int kTf32Threads = 128;
inline constexpr int kTf32Step = 8;  // The K extent of one mma.

template <int kRows, int kHeadDim, int kHeads>
class Tf32Tile {
  static constexpr int kUnit = gpu::kFullVector<float>;
  static constexpr int kUnits = kHeads * kHeadDim / kUnit;  // Of a row.
  static constexpr int kRowsAtOnce = kTf32Threads / kUnits;

 public:
  // In the PV GEMM a lane loads this many neighbouring columns at once, one for each of as many
  // mma.
  static constexpr int kRun = smaller(kHeadDim / 8, kUnit);

  // The column of element i of that GEMM's sums.
  static HF_DEVICE int column_of_sum(int i) {
    const int mma = i / 4;
    return mma / kRun * 8 * kRun + (gpu::first_lane_column() + i % 2) * kRun + mma % kRun;
  }

  // Issues the block's copies of `rows` rows from that one on. The rest of the tile is zeros.
  HF_DEVICE void load(const HeadRows& source, std::int64_t row, int rows, Range heads, int width) {
    const Place own;
    const int head = heads.begin + own.unit * kUnit / kHeadDim;
    const int column = own.unit * kUnit % kHeadDim;
    const int count = head < heads.end ? min(max(width - column, 0), kUnit) : 0;
    const float* first = source.at<float>(row, heads.begin);
    const float* from = source.at<float>(row + own.row, head) + column;
    const bool is_aligned =
        InputRows{{first}, source.row_stride | source.head_stride}.is_aligned_to(kAlignment,
                                                                                 sizeof(float));
    const auto for_rows = [&](auto copy) {
#pragma unroll 4
      for (int pass = 0; pass < kRows / kRowsAtOnce;
           ++pass, from += kRowsAtOnce * source.row_stride) {
        const int i = pass * kRowsAtOnce + own.row;
        copy(static_cast<float*>(tile_.unit(i, own.unit)), i < rows ? count : 0);
      }
    };
    if (!is_aligned)
      return for_rows([&](float* to, int values) { gpu::sm80::load_unaligned(to, from, values); });
    for_rows([&](float* to, int values) {
      ptx::cp_async(values * sizeof(float), to, values > 0 ? from : first);
    });
  }

  // A thread rounds what it has loaded itself, so it need only wait for its own copies.
  HF_DEVICE void round() {
    const Place own;
    HF_UNROLL
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      void* unit = tile_.unit(i + own.row, own.unit);
      const float4 values = *static_cast<const float4*>(unit);
      *static_cast<uint4*>(unit) = {ptx::to_tf32(values.x), ptx::to_tf32(values.y),
                                    ptx::to_tf32(values.z), ptx::to_tf32(values.w)};
    }
  }

  // The A operand of one step, from 16 rows.
  HF_DEVICE void load_a(std::uint32_t (&words)[4], int first_row, int head, int step) const {
    tile_.load_block(words, first_row, head * kHeadDim + step * kTf32Step);
  }

  // products += a (that step of all rows)^T
  HF_DEVICE void qk_step(float (&products)[kRows / 2], const std::uint32_t (&a)[4], int head,
                         int step) const {
    // The lanes name the rows so that each B operand lands in neighbouring registers.
    const int lane = gpu::lane_index();
    const int column = head * kHeadDim + step * kTf32Step + lane / 8 % 2 * kUnit;
    HF_UNROLL
    for (int row = 0; row < kRows; row += 16) {
      std::uint32_t b[4];
      ptx::ldmatrix(b,
                    __cvta_generic_to_shared(&tile_.rows[row + lane / 16 * 8 + lane % 8][column]));
      ptx::mma_tf32(gpu::sm80::accumulator(products, row / 8), a, b[0], b[1]);
      ptx::mma_tf32(gpu::sm80::accumulator(products, row / 8 + 1), a, b[2], b[3]);
    }
  }

  // sums += factors rows. A lane's two neighbouring factors are columns t and t + 4 of an mma's K
  // axis.
  HF_DEVICE void gemm_pv(float (&sums)[kHeadDim / 2], const float (&factors)[kRows / 2],
                         int head) const {
    HF_UNROLL
    for (int row = 0; row < kRows; row += kTf32Step) {
      const float* f = &factors[row / 2];
      const std::uint32_t a[4] = {ptx::to_tf32(f[0]), ptx::to_tf32(f[2]), ptx::to_tf32(f[1]),
                                  ptx::to_tf32(f[3])};
      HF_UNROLL
      for (int column = 0; column < kHeadDim; column += 8 * kRun) {
        const auto run_of = [&](int next) {
          return gpu::load<kRun>(
              &tile_.rows[row + gpu::first_lane_column() + next]
                         [head * kHeadDim + column + gpu::first_lane_row() * kRun]);
        };
        const gpu::Vector<float, kRun> runs[2] = {run_of(0), run_of(1)};
        HF_UNROLL
        for (int i = 0; i < kRun; ++i) {
          ptx::mma_tf32(gpu::sm80::accumulator(sums, column / 8 + i), a,
                        __float_as_uint(runs[0][i]), __float_as_uint(runs[1][i]));
        }
      }
    }
  }

 private:
  // Of the first 16 bytes that a thread loads.
  struct Place {
    unsigned thread = gpu::unhoisted_thread_index();
    int row = static_cast<int>(thread / kUnits), unit = static_cast<int>(thread % kUnits);
  };

  gpu::sm80::Tile<float, kRows, kHeads * kHeadDim> tile_;
};

}  // namespace hyperfuse::hstu::sm80
