// The gradients of x and of `fn` for any type and shape, in fp32 arithmetic. A thread owns one of
// the n d columns, and keeps that column of `fn` and of its gradient while a share of the tokens
// goes by.
#include <algorithm>

#include "gpu/launch.cuh"
#include "gpu/sum_parts.hpp"
#include "gpu/vector.cuh"
#include "mhc/formulas/backward.hpp"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // Tokens whose loads are in flight together.

template <int N, class T>
__global__ void __launch_bounds__(kThreads, 1)
    grad_streams_kernel(const __grid_constant__ StepBackward backward,
                        const Adjoint<N, float>* adjoints, int shares, float* fn_parts) {
  constexpr int kRows = mix_count(N);
  constexpr int kQuads = sizeof(Adjoint<N, float>) / sizeof(float4);
  __shared__ Adjoint<N, float> batch_adjoints[kBatch];
  const Step& step = backward.step;
  const std::int64_t count = step.streams * step.width;
  const int share = static_cast<int>(blockIdx.x % shares);
  const std::int64_t wanted = std::int64_t{blockIdx.x / shares} * kThreads + threadIdx.x;
  // Threads past the end repeat the last column, and store nothing.
  const std::int64_t k = min(wanted, count - 1);
  const std::int64_t stream = k / step.width;
  gpu::await_previous_kernel();

  float weights[kRows];
  float grad_weights[kRows] = {};
  HF_UNROLL
  for (int row = 0; row < kRows; ++row)
    weights[row] = row < step.rows() ? step.fn.as<float>()[row * count + k] : 0;

  for (std::int64_t first = share * kBatch; first < step.tokens; first += shares * kBatch) {
    const int tokens = static_cast<int>(min(step.tokens - first, std::int64_t{kBatch}));
    gpu::Vector<T, 1> x[kBatch];
    gpu::Vector<T, 1> grad_y[kBatch];
    gpu::Vector<T, 1> later[kBatch];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const std::int64_t at = (first + i) * count + k;
      x[i] = gpu::load_if<1>(i < tokens, step.x.as<T>() + at);
      grad_y[i] = gpu::load_if<1>(i < tokens,
                                  backward.grad_y.as<T>() + (first + i - stream) * step.width + k);
      later[i] = gpu::load_if<1>(i < tokens && backward.grad_x_from_later,
                                 backward.grad_x_from_later.as<T>() + at);
    }
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x); i < tokens * kQuads; i += kThreads) {
      reinterpret_cast<float4*>(batch_adjoints)[i] =
          reinterpret_cast<const float4*>(adjoints + first)[i];
    }
    __syncthreads();

    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i >= tokens) break;
      const Adjoint<N, float>& adjoint = batch_adjoints[i];
      float grad = fmaf(adjoint.gate[stream], grad_y[i][0], adjoint.x_factor * x[i][0]);
      HF_UNROLL
      for (int row = 0; row < kRows; ++row) {
        grad = fmaf(adjoint.dots[row], weights[row], grad);
        grad_weights[row] = fmaf(adjoint.dots[row], x[i][0], grad_weights[row]);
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
    if (row < step.rows()) fn_parts[(share * step.rows() + row) * count + k] = grad_weights[row];
  }
}

}  // namespace

void stream_and_fn_gradients(const StepBackward& backward, In adjoints, Call& call) {
  const Step& step = backward.step;
  const std::int64_t count = step.streams * step.width;
  const std::int64_t column_blocks = ceil_div(count, kThreads);
  const auto shares = static_cast<int>(
      std::clamp<std::int64_t>(16 * gpu::multiprocessors(call.device()) / column_blocks, 1,
                               ceil_div(step.tokens, 8 * kBatch)));
  const gpu::PartialSums fn_parts(backward.grad_fn, 1, shares, step.rows() * count, call);
  gpu::with_device_type(step.dtype, [&]<class T>() {
    with_stream_room(step.streams, [&]<int N>() {
      gpu::Launch{.blocks = column_blocks * shares, .threads = kThreads}.enqueue(
          call, grad_streams_kernel<N, T>, backward, adjoints.as<Adjoint<N, float>>(), shares,
          fn_parts.values());
    });
  });
  fn_parts.sum(call);
}

}  // namespace hyperfuse::mhc::cuda
