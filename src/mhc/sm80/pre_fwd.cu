// The portable step, in two passes: project.cu, then the kernel here. Its first blocks turn the
// sums into `post` and `comb`, while the others collapse the streams without waiting for Sinkhorn.
#include "mhc/backends.hpp"
#include "mhc/gpu/columns.cuh"
#include "mhc/gpu/projection.cuh"
#include "mhc/sm80/elementwise.cuh"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::cuda {
namespace {

constexpr int kCoefficientTokens = 16;  // A block's; few, so that their sums come in one round.

HF_HOST_DEVICE std::int64_t coefficient_blocks(const Extent& extent) {
  return ceil_div(extent.tokens, kCoefficientTokens);
}

template <int N>
HF_DEVICE void finish_coefficients(const Step& step, int groups, const float* parts) {
  constexpr int kQuads = sums_stride(N) / 4;
  __shared__ float4 sums[kCoefficientTokens][kQuads];
  const std::int64_t first_token = std::int64_t{blockIdx.x} * kCoefficientTokens;
  const std::int64_t left = step.tokens - first_token;
  const int tokens = left < kCoefficientTokens ? static_cast<int>(left) : kCoefficientTokens;
  const int thread = static_cast<int>(threadIdx.x);

  gpu::prefetch(step.scale.address);
  gpu::prefetch(step.base.as<float>() + min(thread, step.rows() - 1));
  gpu::await_previous_kernel();
  for (int entry = thread; entry < tokens * kQuads; entry += kSpanThreads) {
    const int token = entry / kQuads;
    const int quad = entry % kQuads;
    const float4* first =
        reinterpret_cast<const float4*>(parts) + (first_token + token) * groups * kQuads;
    const float4 sum = gpu::add_in_order<8>(first + quad, groups, kQuads);
    sums[token][quad] = sum;  // NOLINT(clang-analyzer-security.ArrayBound): token < tokens.
    if (step.saved) step.saved.as<float4>()[first_token * kQuads + entry] = sum;
  }
  __syncthreads();
  if (thread < tokens) {
    write_coefficients<N, float>(
        step, first_token + thread,
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): threadIdx.x is not negative.
        reinterpret_cast<const float*>(sums[thread]));
  }
}

// Lane i < N returns stream i's gate. The others add up the squares.
template <int N>
HF_DEVICE float lane_gate(const Step& step, std::int64_t token, int groups, const float* parts) {
  const int lane = gpu::lane_index();
  const int stream = lane < N ? lane : 0;
  if (step.given_gate) return step.given_gate.as<float>()[token * N + stream];
  const float scale = step.scale.as<float>()[0];
  const float base = step.base.as<float>()[stream];
  const float sum = gpu::add_in_order<16>(
      parts + token * groups * sums_stride(N) + (lane < N ? lane : mix_count(N)), groups,
      sums_stride(N));
  const float factor =
      inverse_rms(__shfl_sync(gpu::kAllLanes, sum, N), N * step.width, step.norm_eps);
  return gate_of(logit_of(sum, factor, scale, base), step.eps);
}

template <int N, class T, int kCount>
HF_DEVICE void finish_collapse(const Step& step, int groups, const float* parts) {
  const auto [token, column] = lane_place<kCount>(step, blockIdx.x - coefficient_blocks(step));
  gpu::await_previous_kernel();
  if (token >= step.tokens) return;
  // Lanes past the end still help with the gate.
  const bool in_row = column < step.width;
  const StreamVectors<N, T, kCount> x(
      step.x.as<T>() + token * N * step.width + (in_row ? column : 0), step.width);
  const float own_gate = lane_gate<N>(step, token, groups, parts);
  float gate[N];
  HF_UNROLL
  for (int i = 0; i < N; ++i) gate[i] = __shfl_sync(gpu::kAllLanes, own_gate, i);
  gpu::store_if(in_row, step.y.as<T>() + token * step.width + column, x.collapse(gate));
}

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kSpanThreads)
    finish_kernel(const __grid_constant__ Step step, int groups, const float* parts) {
  if (blockIdx.x < coefficient_blocks(step)) {
    finish_coefficients<N>(step, groups, parts);
  } else {
    finish_collapse<N, T, kCount>(step, groups, parts);
  }
}

}  // namespace

void run(const Step& step, Call& call) {
  const float* parts = project(step, call);
  gpu::with_vector_type(step.dtype, step.width, [&]<class T, int kCount>() {
    with_streams(step.streams, [&]<int N>() {
      gpu::Launch{.blocks = coefficient_blocks(step) + span_blocks<kCount>(step),
                  .threads = kSpanThreads}
          .enqueue(call, finish_kernel<N, T, kCount>, step, Slicing(step.width).groups, parts);
    });
  });
  if (step.norm_weight) normalise_y(step, call);
}

}  // namespace hyperfuse::mhc::cuda
