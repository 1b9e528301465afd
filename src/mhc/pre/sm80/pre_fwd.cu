// `pre` in two passes: pre_fwd_projection.cu, then this kernel. Its first blocks turn the sums into
// `post` and `comb`, while the others collapse the streams without waiting for Sinkhorn.
#include <algorithm>

#include "mhc/pre/sm80/pre.hpp"
#include "mhc/pre/sm80/pre_fwd_early_collapse.cuh"
#include "ptx/async_copy.cuh"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kCoefficientTokens = 8;  // Per block; few, so that their sums load in one round.
constexpr int kLeastThreads = 128;

HF_HOST_DEVICE std::int64_t coefficient_blocks(const PreParams& pre) {
  return pre.projects() ? ceil_div(pre.tokens, kCoefficientTokens) : 0;
}

template <int N, class T>
HF_DEVICE void finish_coefficients(PreParams pre, int groups, const float* parts) {
  constexpr int kPairs = sums_stride(N) / 2;
  __shared__ float2 sums[kCoefficientTokens][kPairs];
  __shared__ float weights[mix_count(N) + 3];  // `base`, then `scale`.
  static_assert(mix_count(N) + 3 <= kLeastThreads);
  const std::int64_t first_token = std::int64_t{blockIdx.x} * kCoefficientTokens;
  const std::int64_t left = pre.tokens - first_token;
  const int tokens = left < kCoefficientTokens ? static_cast<int>(left) : kCoefficientTokens;
  const bool saves_y_dots = DotsWithY::are_saved<N, T>(pre);  // The collapse writes those.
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
  for (int entry = thread; entry < tokens * kPairs; entry += static_cast<int>(blockDim.x)) {
    const int token = entry / kPairs;
    const int pair = entry % kPairs;
    const float2* first =
        reinterpret_cast<const float2*>(parts) + (first_token + token) * 2 * groups * kPairs;
    const float2 sum = add_groups(first + pair, groups, kPairs);
    sums[token][pair] = sum;  // NOLINT(clang-analyzer-security.ArrayBound): token < tokens.
    if (!pre.saved) continue;
    const int count = saves_y_dots ? DotsWithY::kFirstSaved : sums_stride(N);
    float* saved = pre.saved.as<float>() + 2 * (first_token * kPairs + entry);
    if (2 * pair < count) saved[0] = sum.x;
    if (2 * pair + 1 < count) saved[1] = sum.y;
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
    finish_kernel(const __grid_constant__ PreParams pre, const SplitK split_k,
                  const SplitK collapse_k, const float* parts) {
  if (blockIdx.x < coefficient_blocks(pre))
    return finish_coefficients<N, T>(pre, split_k.groups, parts);
  // From the last token, which the first pass left in L2.
  const TokenCollapse<N, T, kCount> collapse(pre, collapse_k, gridDim.x - 1 - blockIdx.x);
  if (pre.norm_weight && blockIdx.x == coefficient_blocks(pre)) collapse.prefetch_norm_weights();
  ptx::pdl_wait_and_trigger();
  collapse.run(parts, split_k.groups);
}

// After an early collapse, which seldom leaves a token.
template <class T>
__global__ void __launch_bounds__(kCollapseWarps* gpu::kWarpSize, 2)
    finish_rest_kernel(const __grid_constant__ PreParams pre, const SplitK split_k,
                       const __grid_constant__ Projected projected) {
  if (blockIdx.x < coefficient_blocks(pre))
    return finish_coefficients<4, T>(pre, split_k.groups, projected.parts);
  ptx::pdl_wait_and_trigger();
  const auto block = static_cast<int>(blockIdx.x - coefficient_blocks(pre));
  EarlyCollapse<T>(pre, split_k, projected, block, gpu::warp_index()).finish();
}

}  // namespace

void run(const PreParams& pre, Call& call, const PostParams* previous) {
  const SplitK split_k(pre.width, size_of(pre.dtype), pre.streams);
  // The collapse has the groups of 4 streams, which suit its half-warps.
  const SplitK collapse_k(pre.width, size_of(pre.dtype), 4);
  if (!pre.projects() && pre.saved)
    call.enqueue_zeros(pre.saved, pre.tokens * sums_stride(pre.streams), DType::float32);
  const Projected projected = pre.projects() ? project(pre, previous, split_k, call) : Projected{};
  if (projected.first_left != nullptr) {
    const gpu::Launch launch{
        .blocks = coefficient_blocks(pre) + projected.token_splits * split_k.halves(),
        .threads = kCollapseWarps * gpu::kWarpSize};
    return gpu::with_device_type(pre.dtype, [&]<class T>() {
      launch.enqueue(call, finish_rest_kernel<T>, pre, split_k, projected);
    });
  }
  const int threads = std::max(
      std::min(round_up(collapse_k.groups, 2), kGroupsAtOnce) * kGroupLanes, kLeastThreads);
  gpu::with_vector_type(pre.dtype, pre.width, [&]<class T, int kCount>() {
    with_streams(pre.streams, [&]<int N>() {
      gpu::Launch{.blocks = coefficient_blocks(pre) + pre.tokens, .threads = threads}.enqueue(
          call, finish_kernel<N, T, kCount>, pre, split_k, collapse_k, projected.parts);
    });
  });
}

}  // namespace hyperfuse::mhc::sm80
