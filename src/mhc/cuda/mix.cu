// `post`: each lane reads one vector of `h` and of every stream, and writes one of every stream.
#include "mhc/backends.hpp"
#include "mhc/columns.cuh"
#include "mhc/cuda/spans.cuh"

namespace hyperfuse::mhc::cuda {
namespace {

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kSpanThreads) mix_kernel(const Mix mix) {
  const auto [token, column] = lane_place<kCount>(mix, blockIdx.x);
  gpu::await_previous_kernel();
  if (token >= mix.tokens || column >= mix.width) return;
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
      gpu::Launch{.blocks = span_blocks<kCount>(mix), .threads = kSpanThreads}.enqueue(call, mix_kernel<N, T, kCount>, mix);
    });
  });
}

}  // namespace hyperfuse::mhc::cuda
