// `post`: each lane reads one vector of `h` and of every stream, and writes one of every stream.
#include "mhc/post/gpu.cuh"
#include "mhc/post/sm80/elementwise.cuh"

namespace hyperfuse::mhc::sm80 {
namespace {

// Up to here the kernel is latency-bound, so it prefetches before the PDL wait.
constexpr int kDecodingTokens = 128;

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kElementwiseThreads) post_kernel(const PostParams params) {
  const auto [token, column] = lane_coord<kCount>(params, blockIdx.x);
  const bool exists = token < params.tokens && column < params.width;
  if (exists && params.tokens <= kDecodingTokens) {
    HF_UNROLL
    for (int i = 0; i < N; ++i)
      ptx::prefetch_l2(params.x.as<T>() + (token * N + i) * params.width + column);
    ptx::prefetch_l2(params.h.as<T>() + token * params.width + column);
    ptx::prefetch_l2(params.post.as<float>() + token * N);
    if (params.comb)
      ptx::prefetch_l2(params.comb.as<float>() + token * N * N + gpu::lane_index() % (N * N));
  }
  ptx::pdl_wait_and_trigger();
  if (!exists) return;
  const auto x_new = mixed_streams<T, kCount>(params, PostWeights<N>(params, token), token, column);
  HF_UNROLL
  for (int j = 0; j < N; ++j) {
    gpu::store(params.x_new.as<T>() + (token * N + j) * params.width + column, x_new.streams[j]);
  }
}

}  // namespace

void run(const PostParams& params, Call& call) {
  gpu::with_vector_type(params.dtype, params.width, [&]<class T, int kCount>() {
    with_streams(params.streams, [&]<int N>() {
      gpu::Launch{.blocks = elementwise_blocks<kCount>(params), .threads = kElementwiseThreads}
          .enqueue(call, post_kernel<N, T, kCount>, params);
    });
  });
}

}  // namespace hyperfuse::mhc::sm80
