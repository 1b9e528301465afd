// The gradients of `logits`: those of each token's sums, and then a product each for x and `fn`.
#include <algorithm>

#include "gpu/sum_parts.hpp"
#include "mhc/logits/sm80/products.cuh"

namespace hyperfuse::mhc::sm80 {
namespace product {
namespace {

constexpr int kWarpColumns = 8 * kRun;

struct Params : LogitsBackwardParams {
  float* grad_sums;  // [tokens, sums]
  unsigned column_blocks, token_splits;
  float* fn_parts;  // [token splits, rows, width]

  HF_DEVICE float grad_dot(std::int64_t token, int row) const {
    return token < forward.tokens && row < forward.rows ? grad_sums[token * forward.sums() + row]
                                                        : 0;
  }

  HF_DEVICE std::int64_t first_column(unsigned block) const {
    return (std::int64_t{block % column_blocks} * kWarps + gpu::warp_index()) * kWarpColumns;
  }
};

__global__ void __launch_bounds__(kThreads)
    grad_sums_kernel(const __grid_constant__ Params params) {
  const std::int64_t token = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  if (token < params.forward.tokens)
    params.find_grad_sums<float>(token, params.grad_sums + token * params.forward.sums());
}

// Product j has column j of each of the warp's 8 runs.
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads, 2)
    grad_x_kernel(const __grid_constant__ Params params) {
  const LogitsParams& forward = params.forward;
  const Matrix<const T, kIsWhole> x{forward.x.as<T>(), forward.tokens, forward.width};
  const Matrix<T, kIsWhole> grad_x{params.grad_x.as<T>(), forward.tokens, forward.width};
  const Matrix<const float, kIsWhole> fn{forward.fn.as<float>(), forward.rows, forward.width};
  const std::int64_t first_column = params.first_column(blockIdx.x);
  const auto token = [&](int tile) {
    return std::int64_t{blockIdx.x / params.column_blocks} * kWarpTokens + 8 * tile + lane_g();
  };
  const auto column = [&](int odd) { return first_column + (2 * lane_t() + odd) * kRun; };
  ptx::pdl_wait_and_trigger();

  Run<T> values[2 * kTiles];
  HF_UNROLL
  for (int i = 0; i < 2 * kTiles; ++i) values[i] = x.load(token(i / 2), column(i % 2));
  float sums[kTiles / 2][kRun][4] = {};
  HF_NO_UNROLL
  for (int first_row = 0; first_row < forward.rows; first_row += 8) {
    const int row = first_row + lane_t();
    const Run<float> weights[2] = {fn.load(row, first_column + lane_g() * kRun),
                                   fn.load(row + 4, first_column + lane_g() * kRun)};
    HF_UNROLL
    for (int i = 0; i < kTiles; i += 2) {
      const float dots[4] = {params.grad_dot(token(i), row), params.grad_dot(token(i + 1), row),
                             params.grad_dot(token(i), row + 4),
                             params.grad_dot(token(i + 1), row + 4)};
      HF_UNROLL
      for (int j = 0; j < kRun; ++j)
        multiply<float>(sums[i / 2][j], dots, weights[0][j], weights[1][j]);
    }
  }
  HF_UNROLL
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (token(i / 2) >= forward.tokens) break;
    const float x_factor = params.grad_sums[token(i / 2) * forward.sums() + forward.rows];
    float run[kRun];
    HF_UNROLL
    for (int j = 0; j < kRun; ++j) run[j] = fmaf(x_factor, values[i][j], sums[i / 4][j][i % 4]);
    grad_x.store(token(i / 2), column(i % 2), run);
  }
}

// The product is transposed. Product j has the pair of columns j of each of the warp's 8 runs.
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads, 2)
    grad_fn_kernel(const __grid_constant__ Params params) {
  const LogitsParams& forward = params.forward;
  const Matrix<const T, kIsWhole> x{forward.x.as<T>(), forward.tokens, forward.width};
  const unsigned row_groups = ceil_div(forward.rows, kWarpRows);
  const auto first_row = static_cast<int>(blockIdx.x % row_groups * kWarpRows);
  const std::int64_t column = params.first_column(blockIdx.x / row_groups) + lane_g() * kRun;
  const std::int64_t split = blockIdx.x / row_groups / params.column_blocks;
  ptx::pdl_wait_and_trigger();

  constexpr int kSteps = 8 / sizeof(T);  // Of 8 tokens.
  float sums[kTiles][kRun / 2][4] = {};
  HF_NO_UNROLL
  for (std::int64_t first = split * 8 * kSteps; first < forward.tokens;
       first += params.token_splits * 8 * kSteps) {
    Run<T> values[2 * kSteps];
    HF_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) values[i] = x.load(first + 4 * i + lane_t(), column);
    HF_UNROLL
    for (int rows = 0; rows < kTiles; ++rows) {
      float dots[2 * kSteps];
      HF_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i)
        dots[i] = params.grad_dot(first + 4 * i + lane_t(), first_row + 8 * rows + lane_g());
      HF_UNROLL
      for (int j = 0; j < kRun; j += 2) {
        add_chain<kSteps>(sums[rows][j / 2], [&](float (&sum)[4], int step) {
          const Run<T>* pair = values + 2 * step;
          multiply<T>(sum, {pair[0][j], pair[0][j + 1], pair[1][j], pair[1][j + 1]}, dots[2 * step],
                      dots[2 * step + 1]);
        });
      }
    }
  }
  const Matrix<float, kIsWhole> part{params.fn_parts + split * forward.rows * forward.width,
                                     forward.rows, forward.width};
  HF_UNROLL
  for (int i = 0; i < 2 * kTiles; ++i) {
    float run[kRun];
    HF_UNROLL
    for (int j = 0; j < kRun; ++j) run[j] = sums[i / 2][j / 2][j % 2 * 2 + i % 2];
    part.store(first_row + i / 2 * 8 + 2 * lane_t() + i % 2, column, run);
  }
}

void enqueue(const LogitsBackwardParams& backward, Call& call) {
  const LogitsParams& forward = backward.forward;
  const std::int64_t column_blocks = ceil_div(forward.width, kWarps * kWarpColumns);
  const std::int64_t fn_blocks = column_blocks * ceil_div(forward.rows, kWarpRows);
  const std::int64_t token_splits =
      std::clamp<std::int64_t>(4 * gpu::multiprocessors(call.device()) / fn_blocks, 1,
                               ceil_div(forward.tokens, 8 * kWarpTokens));
  const gpu::PartialSums fn_parts(backward.grad_fn, 1, token_splits, forward.rows * forward.width,
                                  call);
  const Params params{backward, call.scratch<float>(forward.tokens * forward.sums()),
                      static_cast<unsigned>(column_blocks), static_cast<unsigned>(token_splits),
                      fn_parts.values()};
  const auto launch = [&](std::int64_t blocks, auto kernel) {
    gpu::Launch{.blocks = blocks, .threads = kThreads}.enqueue(call, kernel, params);
  };
  launch(ceil_div(forward.tokens, kThreads), grad_sums_kernel);
  gpu::with_run_type(forward.dtype, forward.width % kRun == 0, [&]<class T, bool kIsWhole>() {
    launch(ceil_div(forward.tokens, kWarpTokens) * column_blocks, grad_x_kernel<T, kIsWhole>);
    if (backward.grad_fn) launch(fn_blocks * token_splits, grad_fn_kernel<T, kIsWhole>);
  });
  fn_parts.sum(call);
}

}  // namespace
}  // namespace product

void run(const LogitsBackwardParams& backward, Call& call) { product::enqueue(backward, call); }

}  // namespace hyperfuse::mhc::sm80
