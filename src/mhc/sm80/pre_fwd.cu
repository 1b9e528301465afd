// `pre` in two passes: pre_fwd_projection.cu, then this kernel. Its first blocks turn the sums into
// `post` and `comb`, while the others collapse the streams without waiting for Sinkhorn.
#include <algorithm>

#include "mhc/backends.hpp"
#include "mhc/sm80/pre.hpp"
#include "mhc/sm80/pre_fwd_collapse.cuh"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kCoefficientTokens = 16;  // Per block; few, so that their sums load in one round.
constexpr int kLeastThreads = 128;

HF_HOST_DEVICE std::int64_t coefficient_blocks(const ProblemShape& shape) {
  return ceil_div(shape.tokens, kCoefficientTokens);
}

template <int N>
HF_DEVICE void finish_coefficients(PreParams pre, int groups, const float* parts) {
  constexpr int kQuads = sums_stride(N) / 4;
  __shared__ float4 sums[kCoefficientTokens][kQuads];
  __shared__ float weights[mix_count(N) + 3];  // `base`, then `scale`.
  static_assert(mix_count(N) + 3 <= kLeastThreads);
  const std::int64_t first_token = std::int64_t{blockIdx.x} * kCoefficientTokens;
  const std::int64_t left = pre.tokens - first_token;
  const int tokens = left < kCoefficientTokens ? static_cast<int>(left) : kCoefficientTokens;
  const int thread = static_cast<int>(threadIdx.x);

  const float* weight = thread < mix_count(N)
                            ? pre.base.as<float>() + min(thread, pre.rows() - 1)
                            : pre.scale.as<float>() + min(thread - mix_count(N), pre.scales - 1);
  ptx::prefetch_l2(weight);
  ptx::pdl_wait_and_trigger();
  // Loaded beside the sums, since everything after them is one dependent chain.
  if (thread < mix_count(N) + 3) ptx::cp_async_cached<sizeof(float)>(&weights[thread], weight);
  ptx::cp_async_commit();
  HF_NO_UNROLL
  for (int entry = thread; entry < tokens * kQuads; entry += static_cast<int>(blockDim.x)) {
    const int token = entry / kQuads;
    const int quad = entry % kQuads;
    const float4* first =
        reinterpret_cast<const float4*>(parts) + (first_token + token) * groups * kQuads;
    const float4 sum = gpu::add_in_order<16>(first + quad, groups, kQuads);
    sums[token][quad] = sum;  // NOLINT(clang-analyzer-security.ArrayBound): token < tokens.
    if (pre.saved) pre.saved.as<float4>()[first_token * kQuads + entry] = sum;
  }
  ptx::cp_async_wait<0>();
  __syncthreads();
  pre.base = {weights};
  pre.scale = {weights + mix_count(N)};
  if (thread < tokens) {
    write_coefficients<N, float>(
        pre, first_token + thread,
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): threadIdx.x is not negative.
        reinterpret_cast<const float*>(sums[thread]));
  }
}

template <int N, class T, int kCount>
__global__ void __launch_bounds__(kGroupsAtOnce* kGroupLanes, 2)
    finish_kernel(const __grid_constant__ PreParams pre, const SplitK split_k, const float* parts) {
  if (blockIdx.x < coefficient_blocks(pre))
    return finish_coefficients<N>(pre, split_k.groups, parts);
  // From the last token, which the first pass left in L2.
  const TokenCollapse<N, T, kCount> collapse(pre, split_k, gridDim.x - 1 - blockIdx.x);
  if (pre.norm_weight && blockIdx.x == coefficient_blocks(pre)) collapse.prefetch_norm_weights();
  ptx::pdl_wait_and_trigger();
  collapse.run(parts);
}

}  // namespace

void run(const PreParams& pre, Call& call, const PostParams* previous) {
  const SplitK split_k(pre.width, size_of(pre.dtype));
  const float* parts = project(pre, previous, split_k, call);
  const int threads =
      std::max(std::min(round_up(split_k.groups, 2), kGroupsAtOnce) * kGroupLanes, kLeastThreads);
  gpu::with_vector_type(pre.dtype, pre.width, [&]<class T, int kCount>() {
    with_streams(pre.streams, [&]<int N>() {
      gpu::Launch{.blocks = coefficient_blocks(pre) + pre.tokens, .threads = threads}.enqueue(
          call, finish_kernel<N, T, kCount>, pre, split_k, parts);
    });
  });
}

}  // namespace hyperfuse::mhc::sm80
