// `pre` in two passes: pre_fwd_projection.cu, then this kernel. Its first blocks turn the sums into
// `post` and `comb`, while the others collapse the streams without waiting for Sinkhorn.
#include "mhc/backends.hpp"
#include "mhc/gpu/columns.cuh"
#include "mhc/gpu/projection.cuh"
#include "mhc/sm80/elementwise.cuh"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kCoefficientTokens = 16;  // Per block; few, so that their sums load in one round.

HF_HOST_DEVICE std::int64_t coefficient_blocks(const ProblemShape& shape) {
  return ceil_div(shape.tokens, kCoefficientTokens);
}

template <int N>
HF_DEVICE void finish_coefficients(const PreParams& pre, int groups, const float* parts) {
  constexpr int kQuads = sums_stride(N) / 4;
  __shared__ float4 sums[kCoefficientTokens][kQuads];
  const std::int64_t first_token = std::int64_t{blockIdx.x} * kCoefficientTokens;
  const std::int64_t left = pre.tokens - first_token;
  const int tokens = left < kCoefficientTokens ? static_cast<int>(left) : kCoefficientTokens;
  const int thread = static_cast<int>(threadIdx.x);

  ptx::prefetch_l2(pre.scale.address);
  ptx::prefetch_l2(pre.base.as<float>() + min(thread, pre.rows() - 1));
  ptx::pdl_wait_and_trigger();
  for (int entry = thread; entry < tokens * kQuads; entry += kElementwiseThreads) {
    const int token = entry / kQuads;
    const int quad = entry % kQuads;
    const float4* first =
        reinterpret_cast<const float4*>(parts) + (first_token + token) * groups * kQuads;
    const float4 sum = gpu::add_in_order<8>(first + quad, groups, kQuads);
    sums[token][quad] = sum;  // NOLINT(clang-analyzer-security.ArrayBound): token < tokens.
    if (pre.saved) pre.saved.as<float4>()[first_token * kQuads + entry] = sum;
  }
  __syncthreads();
  if (thread < tokens) {
    write_coefficients<N, float>(
        pre, first_token + thread,
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): threadIdx.x is not negative.
        reinterpret_cast<const float*>(sums[thread]));
  }
}

// Lane i < N returns stream i's gate. The others add up the squares.
template <int N>
HF_DEVICE float lane_gate(const PreParams& pre, std::int64_t token, int groups,
                          const float* parts) {
  const int lane = gpu::lane_index();
  const int stream = lane < N ? lane : 0;
  if (pre.given_gate) return pre.given_gate.as<float>()[token * N + stream];
  const float scale = pre.scale.as<float>()[0];
  const float base = pre.base.as<float>()[stream];
  const float sum = gpu::add_in_order<16>(
      parts + token * groups * sums_stride(N) + (lane < N ? lane : mix_count(N)), groups,
      sums_stride(N));
  const float factor =
      inverse_rms(__shfl_sync(gpu::kAllLanes, sum, N), N * pre.width, pre.norm_eps);
  return gate_of(logit_of(sum, factor, scale, base), pre.eps);
}

template <int N, class T, int kCount>
HF_DEVICE void finish_collapse(const PreParams& pre, int groups, const float* parts) {
  const auto [token, column] = lane_coord<kCount>(pre, blockIdx.x - coefficient_blocks(pre));
  ptx::pdl_wait_and_trigger();
  if (token >= pre.tokens) return;
  // Lanes past the end still help with the gate.
  const bool in_row = column < pre.width;
  const StreamVectors<N, T, kCount> x(pre.x.as<T>() + token * N * pre.width + (in_row ? column : 0),
                                      pre.width);
  const float own_gate = lane_gate<N>(pre, token, groups, parts);
  float gate[N];
  HF_UNROLL
  for (int i = 0; i < N; ++i) gate[i] = __shfl_sync(gpu::kAllLanes, own_gate, i);
  gpu::store_if(in_row, pre.y.as<T>() + token * pre.width + column, x.collapse(gate));
}

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kElementwiseThreads)
    finish_kernel(const __grid_constant__ PreParams pre, int groups, const float* parts) {
  if (blockIdx.x < coefficient_blocks(pre)) {
    finish_coefficients<N>(pre, groups, parts);
  } else {
    finish_collapse<N, T, kCount>(pre, groups, parts);
  }
}

}  // namespace

void run(const PreParams& pre, Call& call) {
  const float* parts = project(pre, call);
  gpu::with_vector_type(pre.dtype, pre.width, [&]<class T, int kCount>() {
    with_streams(pre.streams, [&]<int N>() {
      gpu::Launch{.blocks = coefficient_blocks(pre) + elementwise_blocks<kCount>(pre),
                  .threads = kElementwiseThreads}
          .enqueue(call, finish_kernel<N, T, kCount>, pre, SplitK(pre.width).groups, parts);
    });
  });
  if (pre.norm_weight) normalise_y(pre, call);
}

}  // namespace hyperfuse::mhc::sm80
