// bf16 GEMM on AMX, with a 2 x 2 block of tile registers as the accumulator.
#include "simd/isa/amx.hpp"
#include "simd/prefetcher.hpp"

HF_FEATURES_BEGIN("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")
namespace hyperfuse::simd::avx512 {
namespace {

constexpr int kSide = 2 * amx::kRows;
constexpr int kMaxDepth = 256;
constexpr int kLeftPitch = kMaxDepth + amx::kDepth;
static_assert(kSide == kPadding && amx::kDepth == kPadding);

HF_INLINE __m512i round_pair(Floats first, Floats second) {
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second, first));
}

// Each even row gets itself and the next, rounded and interleaved.
void prepare(Tile right, int rows, int columns) {
  const Words lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto order = reinterpret_cast<__m512i>(lanes | (lanes + kLanes) << 16U);
  for (int row = 0; row < round_up(rows, amx::kDepth); row += 2) {
    for (int column = 0; column < round_up(columns, kSide); column += kLanes) {
      const Floats even = row < rows ? load(right[row] + column) : Floats{};
      const Floats odd = row + 1 < rows ? load(right[row + 1] + column) : Floats{};
      store_bytes(right[row] + column, _mm512_permutexvar_epi16(order, round_pair(even, odd)));
    }
  }
}

// Pads `left` with zeros both ways.
void round_rows(const Block left, BFloat16* rounded) {
  for (int row = 0; row < kSide; ++row) {
    BFloat16* to = rounded + row * kLeftPitch;
    if (row >= left.rows) {
      std::memset(static_cast<void*>(to), 0,
                  round_up(left.columns, amx::kDepth) * sizeof(BFloat16));
      continue;
    }
    const float* from = static_cast<const float*>(left.data) + row * left.row_stride;
    int column = 0;
    for (; column + kPair <= left.columns; column += kPair) {
      store_bytes(to + column, round_pair(load(from + column), load(from + column + kLanes)));
    }
    if (const int rest = left.columns - column; rest > 0) {
      store_bytes(to + column,
                  round_pair(load_first(from + column, smaller(rest, kLanes)),
                             load_first(from + column + kLanes, larger(rest - kLanes, 0))));
    }
  }
}

void multiply_square(const BFloat16* left, Tile right, Tile result, int depth, bool adds) {
  float* const upper = result[0];
  float* const lower = result[amx::kRows];
  if (adds) {
    amx::load<0>(upper, result.pitch);
    amx::load<1>(upper + kLanes, result.pitch);
    amx::load<2>(lower, result.pitch);
    amx::load<3>(lower + kLanes, result.pitch);
  } else {
    amx::zero<0>();
    amx::zero<1>();
    amx::zero<2>();
    amx::zero<3>();
  }
  for (int step = 0; step < depth; step += amx::kDepth) {
    amx::load<4>(left + step, kLeftPitch);
    amx::load<6>(right[step], 2 * right.pitch);
    amx::multiply_add<0, 4, 6>();
    amx::load<7>(right[step] + kLanes, 2 * right.pitch);
    amx::multiply_add<1, 4, 7>();
    amx::load<5>(left + amx::kRows * kLeftPitch + step, kLeftPitch);
    amx::multiply_add<2, 5, 6>();
    amx::multiply_add<3, 5, 7>();
  }
  amx::store<0>(upper, result.pitch);
  amx::store<1>(upper + kLanes, result.pitch);
  amx::store<2>(lower, result.pitch);
  amx::store<3>(lower + kLanes, result.pitch);
}

void multiply(const GemmProblem& job) {
  alignas(64) float transposed[kSide * kMaxDepth];
  alignas(64) BFloat16 rounded[kSide * kLeftPitch];
  Prefetcher prefetcher(job.upcoming,
                        ceil_div(job.left.rows, kSide) * ceil_div(job.columns, kSide));
  for (int row = 0; row < job.left.rows; row += kSide) {
    Block left = job.left;
    left.data = static_cast<const float*>(left.data) + row * left.row_stride;
    left.rows = smaller(left.rows - row, kSide);
    if (left.column_stride != 1) {
      const Tile tile{transposed, round_up(left.columns, kPadding)};
      kKernels.widen(left, tile);
      left = tile.block(left.rows, left.columns);
    }
    round_rows(left, rounded);
    for (int column = 0; column < job.columns; column += kSide) {
      multiply_square(rounded, {job.right.data + column, job.right.pitch},
                      {job.result[row] + column, job.result.pitch}, left.columns, job.adds);
      prefetcher.step();
    }
  }
}

}  // namespace

constinit const Gemm kAmx{.block_rows = 2 * kSide,
                          .granule = kSide,
                          .begin = amx::configure,
                          .end = amx::release,
                          .prepare = prepare,
                          .multiply = multiply};

}  // namespace hyperfuse::simd::avx512
HF_TARGET_END
