// `post`: each lane reads one vector of `h` and of every stream, and writes one of every stream.
#include "mhc/backends.hpp"
#include "mhc/columns.cuh"
#include "mhc/cuda/spans.cuh"

namespace hyperfuse::mhc::cuda {
namespace {

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kSpanThreads) mix_kernel(const Mix<T, float> mix) {
  const auto [token, column] = lane_place<kCount>(mix, blockIdx.x);
  gpu::await_previous_kernel();
  if (token >= mix.tokens || column >= mix.width) return;

  const std::int64_t first = token * N * mix.width + column;
  const StreamVectors<N, T, kCount> x(mix.x + first, mix.width);
  const auto h = gpu::load<kCount>(mix.h + token * mix.width + column);
  // Before any store, which for all the compiler knows could change them.
  constexpr int kRun = N % 4 == 0 ? 4 : 1;
  float post[N];
  float comb[N * N];
  gpu::load_floats<kRun>(post, mix.post + token * N);
  gpu::load_floats<kRun>(comb, mix.comb + token * N * N);

  HF_UNROLL
  for (int j = 0; j < N; ++j)
    gpu::store(mix.x_new + first + j * mix.width, x.mix(j, post, comb, h));
}

}  // namespace

void mix(const Mix<>& mix, void* stream) {
  gpu::with_vector_type(mix.dtype, mix.width, [&]<class T, int kCount>() {
    with_streams(mix.streams, [&]<int N>() {
      gpu::Launch{.blocks = span_blocks<kCount>(mix), .threads = kSpanThreads, .stream = stream}(
          mix_kernel<N, T, kCount>, mix.as<T, float>());
    });
  });
}

}  // namespace hyperfuse::mhc::cuda
