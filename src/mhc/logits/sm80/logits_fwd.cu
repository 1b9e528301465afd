// `logits` with split-K. The splits depend on the width alone, and so do a token's bits.
#include "gpu/reduce.cuh"
#include "mhc/logits/sm80/products.cuh"

namespace hyperfuse::mhc::sm80 {
namespace product {
namespace {

constexpr int kSplitColumns = 1024;
constexpr int kStepColumns = 4 * kRun;

// `parts` is [tokens, splits, sums]. Blocks that have the same streams are neighbours.
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads, 2)
    project_kernel(const __grid_constant__ LogitsParams params, unsigned splits, float* parts) {
  const Matrix<const T, kIsWhole> x{params.x.as<T>(), params.tokens, params.width};
  const Matrix<const float, kIsWhole> fn{params.fn.as<float>(), params.rows, params.width};
  const unsigned row_groups = ceil_div(params.rows, kWarpRows);
  const auto first_row = static_cast<int>(blockIdx.x % row_groups * kWarpRows);
  const std::int64_t split = blockIdx.x / row_groups % splits;
  const std::int64_t first_token =
      (std::int64_t{blockIdx.x / row_groups / splits} * kWarps + gpu::warp_index()) * kWarpTokens;
  ptx::pdl_wait_and_trigger();
  if (first_token >= params.tokens) return;

  float sums[kTiles / 2][kTiles][4] = {};
  float squares[kTiles] = {};
  const std::int64_t end = min((split + 1) * kSplitColumns, params.width);
#pragma unroll(kIsWhole && sizeof(T) == 2 ? 2 : 1)
  for (std::int64_t first = split * kSplitColumns; first < end; first += kStepColumns) {
    Run<T> values[kTiles];
    Run<float> weights[kTiles];
    HF_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      values[i] = x.load(first_token + 8 * i + lane_g(), first + kRun * lane_t());
      weights[i] = fn.load(first_row + 8 * i + lane_g(), first + kRun * lane_t());
    }
    HF_UNROLL
    for (int i = 0; i < kTiles; ++i) gpu::add_products(squares[i], values[i], values[i]);
    HF_UNROLL
    for (int i = 0; i < kTiles / 2 * kTiles; ++i) {
      const Run<T>* pair = values + i % 2 * 2;
      add_chain<kRun / 2>(sums[i % 2][i / 2], [&](float (&sum)[4], int step) {
        const int k = 2 * step;
        multiply<T>(sum, {pair[0][k], pair[1][k], pair[0][k + 1], pair[1][k + 1]},
                    weights[i / 2][k], weights[i / 2][k + 1]);
      });
    }
  }

  HF_UNROLL
  for (int i = 0; i < kTiles; ++i) {
    const float of_token = gpu::warp_reduce_sum<4>(squares[i]);
    const std::int64_t token = first_token + 8 * i + lane_g();
    if (token >= params.tokens) continue;
    float* part = parts + (token * splits + split) * params.sums();
    if (first_row == 0 && lane_t() == 0) part[params.rows] = of_token;
    HF_UNROLL
    for (int j = 0; j < 2 * kTiles; ++j) {
      const int row = first_row + j / 2 * 8 + 2 * lane_t() + j % 2;
      if (row < params.rows) part[row] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
  }
}

// A thread for each sum of each token.
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ LogitsParams params, int splits, const float* parts) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t token = index / params.sums();
  const auto number = static_cast<int>(index % params.sums());
  ptx::pdl_wait_and_trigger();
  if (token >= params.tokens) return;
  const auto total = [&](int which) {
    return gpu::add_in_order<8>(parts + token * splits * params.sums() + which, splits,
                                params.sums());
  };
  params.store<float>(token, number, total(number), total(params.rows));
}

}  // namespace
}  // namespace product

void run(const LogitsParams& params, Call& call) {
  using product::kThreads;
  const auto splits = static_cast<int>(ceil_div(params.width, product::kSplitColumns));
  auto* parts = call.scratch<float>(params.tokens * splits * params.sums());
  const std::int64_t blocks = ceil_div(params.tokens, product::kWarps * product::kWarpTokens) *
                              splits * ceil_div(params.rows, product::kWarpRows);
  gpu::with_run_type(params.dtype, params.width % gpu::kRun == 0, [&]<class T, bool kIsWhole>() {
    gpu::Launch{.blocks = blocks, .threads = kThreads}.enqueue(
        call, product::project_kernel<T, kIsWhole>, params, splits, parts);
  });
  gpu::Launch{.blocks = ceil_div(params.tokens * params.sums(), kThreads), .threads = kThreads}
      .enqueue(call, product::finish_kernel, params, splits, parts);
}

}  // namespace hyperfuse::mhc::sm80
