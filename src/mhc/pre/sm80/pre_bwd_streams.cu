// The gradients of x and of `fn` for any type and shape, in fp32 arithmetic. A thread owns one of
// the n d columns, and keeps that column of `fn` and of its gradient while a share of the tokens
// goes by.
#include <algorithm>

#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "mhc/pre/formulas/backward.hpp"
#include "mhc/pre/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // Tokens whose loads are in flight together.

template <int N, class T>
__global__ void __launch_bounds__(kThreads, 1)
    grad_streams_kernel(const __grid_constant__ PreBackwardParams backward,
                        const CoefficientGrads<N, float>* coefficient_grads, int token_splits,
                        float* fn_parts) {
  constexpr int kRows = mix_count(N);
  constexpr int kQuads = sizeof(CoefficientGrads<N, float>) / sizeof(float4);
  __shared__ CoefficientGrads<N, float> batch_grads[kBatch];
  const PreParams& pre = backward.forward;
  const std::int64_t count = pre.streams * pre.width;
  const int token_split = static_cast<int>(blockIdx.x % token_splits);
  const std::int64_t wanted = std::int64_t{blockIdx.x / token_splits} * kThreads + threadIdx.x;
  // Threads past the end repeat the last column, and store nothing.
  const std::int64_t k = min(wanted, count - 1);
  const std::int64_t stream = k / pre.width;
  ptx::pdl_wait_and_trigger();

  float weights[kRows];
  float grad_weights[kRows] = {};
  HF_UNROLL
  for (int row = 0; row < kRows; ++row)
    weights[row] = row < pre.rows() ? pre.fn.as<float>()[row * count + k] : 0;

  for (std::int64_t first = token_split * kBatch; first < pre.tokens;
       first += token_splits * kBatch) {
    const int tokens = static_cast<int>(min(pre.tokens - first, std::int64_t{kBatch}));
    gpu::Vector<T, 1> x[kBatch];
    gpu::Vector<T, 1> grad_y[kBatch];
    gpu::Vector<T, 1> later[kBatch];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const std::int64_t at = (first + i) * count + k;
      x[i] = gpu::load_if<1>(i < tokens, pre.x.as<T>() + at);
      grad_y[i] = gpu::load_if<1>(i < tokens,
                                  backward.grad_y.as<T>() + (first + i - stream) * pre.width + k);
      later[i] = gpu::load_if<1>(i < tokens && backward.grad_x_from_later,
                                 backward.grad_x_from_later.as<T>() + at);
    }
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x); i < tokens * kQuads; i += kThreads) {
      reinterpret_cast<float4*>(batch_grads)[i] =
          reinterpret_cast<const float4*>(coefficient_grads + first)[i];
    }
    __syncthreads();

    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i >= tokens) break;
      const CoefficientGrads<N, float>& token_grads = batch_grads[i];
      float grad = fmaf(token_grads.gate[stream], grad_y[i][0], token_grads.x_factor * x[i][0]);
      HF_UNROLL
      for (int row = 0; row < kRows; ++row) {
        grad = fmaf(token_grads.dots[row], weights[row], grad);
        grad_weights[row] = fmaf(token_grads.dots[row], x[i][0], grad_weights[row]);
      }
      grad += later[i][0];
      const std::int64_t at = (first + i) * count + k;
      if (wanted < count && backward.grad_is_wide) backward.grad_x.as<float>()[at] = grad;
      if (wanted < count && !backward.grad_is_wide)
        backward.grad_x.as<T>()[at] = static_cast<T>(grad);
    }
  }

  if (fn_parts == nullptr || wanted >= count) return;
  HF_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (row < pre.rows())
      fn_parts[(token_split * pre.rows() + row) * count + k] = grad_weights[row];
  }
}

}  // namespace

void stream_and_fn_gradients(const PreBackwardParams& backward, InputPtr coefficient_grads,
                             gpu::PendingSums& sums, Call& call) {
  const PreParams& pre = backward.forward;
  const std::int64_t count = pre.streams * pre.width;
  const std::int64_t column_blocks = ceil_div(count, kThreads);
  const auto token_splits = static_cast<int>(
      std::clamp<std::int64_t>(16 * gpu::multiprocessors(call.device()) / column_blocks, 1,
                               ceil_div(pre.tokens, 8 * kBatch)));
  const gpu::PartialSums fn_parts(backward.grad_fn, 1, token_splits, pre.rows() * count, call);
  gpu::with_device_type(pre.dtype, [&]<class T>() {
    with_padded_streams(pre.streams, [&]<int N>() {
      gpu::Launch{.blocks = column_blocks * token_splits, .threads = kThreads}.enqueue(
          call, grad_streams_kernel<N, T>, backward,
          coefficient_grads.as<CoefficientGrads<N, float>>(), token_splits, fn_parts.values());
    });
  });
  fn_parts.add_to(sums);
}

}  // namespace hyperfuse::mhc::sm80
