// The portable step, in two passes: project.cu, then the kernel here. Its first blocks turn the
// sums into `post` and `comb`, while the others collapse the streams without waiting for Sinkhorn.
#include "mhc/backends.hpp"
#include "mhc/columns.cuh"
#include "mhc/cuda/project.hpp"
#include "mhc/cuda/spans.cuh"
#include "mhc/projection.cuh"

namespace hyperfuse::mhc::cuda {
namespace {

constexpr int kCoefficientTokens = 16;  // A block's; few, so that their sums come in one round.

HF_HOST_DEVICE std::int64_t coefficient_blocks(const Extent& extent) {
  return ceil_div(extent.tokens, kCoefficientTokens);
}

template <int N, class T>
HF_DEVICE void finish_coefficients(const GpuStep<T>& step, int groups, const float* parts) {
  constexpr int kQuads = sums_stride(N) / 4;
  __shared__ float4 sums[kCoefficientTokens][kQuads];
  const std::int64_t first_token = std::int64_t{blockIdx.x} * kCoefficientTokens;
  const int tokens =
      static_cast<int>(min(step.tokens - first_token, std::int64_t{kCoefficientTokens}));
  const int thread = static_cast<int>(threadIdx.x);

  gpu::prefetch(step.scale);
  gpu::prefetch(step.base + thread % mix_count(N));
  gpu::await_previous_kernel();
  for (int entry = thread; entry < tokens * kQuads; entry += kSpanThreads) {
    const int token = entry / kQuads;
    const int quad = entry % kQuads;
    const float4* first =
        reinterpret_cast<const float4*>(parts) + (first_token + token) * groups * kQuads;
    sums[token][quad] = add_in_order<8>(first + quad, groups, kQuads);
  }
  __syncthreads();
  if (thread < tokens) {
    write_coefficients<N>(step, first_token + thread, reinterpret_cast<const float*>(sums[thread]));
  }
}

template <int N, class T, int kCount>
HF_DEVICE void finish_collapse(const GpuStep<T>& step, int groups, const float* parts) {
  const auto [token, column] = lane_place<kCount>(step, blockIdx.x - coefficient_blocks(step));
  gpu::await_previous_kernel();
  if (token >= step.tokens) return;
  // Lanes past the end still help with the gate.
  const bool in_row = column < step.width;
  const StreamVectors<N, T, kCount> x(step.x + token * N * step.width + (in_row ? column : 0),
                                      step.width);

  // Lane i < N adds up stream i's dot product, and the others the squares.
  const int lane = gpu::lane_index();
  const float scale = step.scale[0];
  const float base = step.base[lane < N ? lane : 0];
  const float sum =
      add_in_order<16>(parts + token * groups * sums_stride(N) + (lane < N ? lane : mix_count(N)),
                       groups, sums_stride(N));
  const float factor =
      inverse_rms(__shfl_sync(gpu::kAllLanes, sum, N), N * step.width, step.settings.norm_eps);
  const float own_gate = gate_of(logit(sum, factor, scale, base), step.settings.eps);
  float gate[N];
  HF_UNROLL
  for (int i = 0; i < N; ++i) gate[i] = __shfl_sync(gpu::kAllLanes, own_gate, i);

  if (in_row) gpu::store(step.y + token * step.width + column, x.collapse(gate));
}

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kSpanThreads)
    finish_kernel(const GpuStep<T> step, int groups, const float* parts) {
  if (blockIdx.x < coefficient_blocks(step)) {
    finish_coefficients<N>(step, groups, parts);
  } else {
    finish_collapse<N, T, kCount>(step, groups, parts);
  }
}

}  // namespace

std::int64_t step_scratch_floats(const Extent& extent) {
  return extent.tokens * Slicing(extent.width).groups * sums_stride(extent.streams);
}

void step(const Step<>& step, float* scratch, void* stream) {
  project(step, scratch, stream);
  gpu::with_vector_type(step.dtype, step.width, [&]<class T, int kCount>() {
    with_streams(step.streams, [&]<int N>() {
      gpu::Launch{.blocks = coefficient_blocks(step) + span_blocks<kCount>(step),
                  .threads = kSpanThreads,
                  .stream = stream}(finish_kernel<N, T, kCount>, step.as<T, float, float>(),
                                    Slicing(step.width).groups, scratch);
    });
  });
}

}  // namespace hyperfuse::mhc::cuda
