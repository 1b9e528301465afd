// The backward of `post`, a block a token, so that the coefficients' gradients need no second
// kernel.
#include "gpu/reduce.cuh"
#include "mhc/post/gpu.cuh"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kThreads = 128;

template <int N, class T, class Grad, int kCount>
__global__ void __launch_bounds__(kThreads, 1)
    post_backward_kernel(const __grid_constant__ PostBackwardParams backward) {
  __shared__ gpu::BlockSums<(N + 1) * N, kThreads> sums;
  const PostParams& params = backward.forward;
  const int n = params.streams;
  const std::int64_t token = blockIdx.x;
  ptx::pdl_wait_and_trigger();
  PostGradient<N, float> gradient;
  gradient.template load<float>(params, n, token);

  HF_NO_UNROLL
  for (std::int64_t column = threadIdx.x * kCount; column < params.width;
       column += blockDim.x * kCount) {
    const std::int64_t row_at = token * params.width + column;
    const std::int64_t streams_at = token * n * params.width + column;
    const StreamVectors<N, Grad, kCount> grad(backward.grad_x_new.as<Grad>() + streams_at,
                                              params.width, n);
    const StreamVectors<N, T, kCount> x(params.x.as<T>() + streams_at, params.width, n);
    const auto h = gpu::load<kCount>(params.h.as<T>() + row_at);
    const auto source_gradient = [&](int s, const gpu::Vector<T, kCount>& source) {
      float values[kCount];
      HF_UNROLL
      for (int c = 0; c < kCount; ++c) {
        float grads[N];
        grad.read_column(c, grads);
        values[c] = gradient.column(s, source[c], grads);
      }
      return gpu::Vector<T, kCount>::rounded(values);
    };
    gpu::store(backward.grad_h.as<T>() + row_at, source_gradient(0, h));
    HF_UNROLL
    for (int i = 0; i < N; ++i) {
      gpu::store_if(i < n, backward.grad_x.as<T>() + streams_at + i * params.width,
                    source_gradient(1 + i, x.streams[i]));
    }
  }

  sums.add(&gradient.grad_weights[0][0]);
  for (int i = static_cast<int>(threadIdx.x); i < params.weight_rows() * n;
       i += static_cast<int>(blockDim.x)) {
    grad_weight_at<float>(backward, token, i / n, i % n) = sums.total(i / n * N + i % n);
  }
}

}  // namespace

void run(const PostBackwardParams& backward, Call& call) {
  const PostParams& params = backward.forward;
  gpu::with_vector_type(params.dtype, params.width, [&]<class T, int kWidest>() {
    with_padded_streams(params.streams, [&]<int N>() {
      // 8 streams' weights and sums leave no registers for vectors.
      constexpr int kCount = N == 4 ? kWidest : 1;
      gpu::Launch{.blocks = params.tokens,
                  .threads = gpu::threads_for(params.width / kCount, kThreads)}
          .enqueue(call,
                   backward.grad_is_wide ? post_backward_kernel<N, T, float, kCount>
                                         : post_backward_kernel<N, T, T, kCount>,
                   backward);
    });
  });
}

}  // namespace hyperfuse::mhc::sm80
