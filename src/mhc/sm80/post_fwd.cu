// `post`: each lane reads one vector of `h` and of every stream, and writes one of every stream.
#include "mhc/backends.hpp"
#include "mhc/gpu/columns.cuh"
#include "mhc/sm80/elementwise.cuh"

namespace hyperfuse::mhc::cuda {
namespace {

// So few wait mostly for memory's latency, which can pass while the kernel before them ends.
constexpr int kDecodingTokens = 128;

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kSpanThreads) mix_kernel(const Mix mix) {
  const auto [token, column] = lane_place<kCount>(mix, blockIdx.x);
  const bool exists = token < mix.tokens && column < mix.width;
  if (exists && mix.tokens <= kDecodingTokens) {
    HF_UNROLL
    for (int i = 0; i < N; ++i) gpu::prefetch(mix.x.as<T>() + (token * N + i) * mix.width + column);
    gpu::prefetch(mix.h.as<T>() + token * mix.width + column);
    gpu::prefetch(mix.post.as<float>() + token * N);
    gpu::prefetch(mix.comb.as<float>() + token * N * N + gpu::lane_index() % (N * N));
  }
  gpu::await_previous_kernel();
  if (!exists) return;
  const auto x_new = mixed_streams<T, kCount>(mix, MixWeights<N>(mix, token), token, column);
  HF_UNROLL
  for (int j = 0; j < N; ++j) {
    gpu::store(mix.x_new.as<T>() + (token * N + j) * mix.width + column, x_new.streams[j]);
  }
}

}  // namespace

void run(const Mix& mix, Call& call) {
  gpu::with_vector_type(mix.dtype, mix.width, [&]<class T, int kCount>() {
    with_streams(mix.streams, [&]<int N>() {
      gpu::Launch{.blocks = span_blocks<kCount>(mix), .threads = kSpanThreads}.enqueue(
          call, mix_kernel<N, T, kCount>, mix);
    });
  });
}

}  // namespace hyperfuse::mhc::cuda
