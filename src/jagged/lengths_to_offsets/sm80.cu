// A prefix sum in one block, which takes a few thousand lengths at a time.
#include "gpu/launch.cuh"
#include "jagged/lengths_to_offsets/params.hpp"

namespace hyperfuse::jagged::sm80 {

namespace {

constexpr int kMostThreads = 1024;
constexpr int kThreadLengths = 4;

// Returns the sum over this lane and those before it.
HF_DEVICE std::int64_t inclusive_warp_scan(std::int64_t value) {
  HF_UNROLL
  for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
    const std::int64_t earlier = __shfl_up_sync(gpu::kAllLanes, value, distance);
    if (gpu::lane_index() >= distance) value += earlier;
  }
  return value;
}

__global__ void __launch_bounds__(kMostThreads)
    prefix_sum_kernel(const OffsetsParams params, const ErrorSink errors) {
  __shared__ std::int64_t of_warps[gpu::kWarpSize];
  ptx::pdl_wait_and_trigger();
  const int warp = gpu::warp_index();
  const auto threads = static_cast<int>(blockDim.x);
  BadValue found;
  std::int64_t before_chunk = 0;
  for (int chunk = 0; chunk <= params.sequences; chunk += threads * kThreadLengths) {
    // Each thread adds up its lengths, and each warp its threads' sums.
    const int first = chunk + static_cast<int>(threadIdx.x) * kThreadLengths;
    std::int64_t lengths[kThreadLengths];
    std::int64_t own = 0;
    HF_UNROLL
    for (int i = 0; i < kThreadLengths; ++i) own += lengths[i] = params.length(first + i, found);
    const std::int64_t in_warp = inclusive_warp_scan(own);
    if (gpu::lane_index() == gpu::kWarpSize - 1) of_warps[warp] = in_warp;
    __syncthreads();

    // Every warp scans the warps' sums for itself.
    const bool has_warp = gpu::lane_index() * gpu::kWarpSize < threads;
    const std::int64_t of_warp = has_warp ? of_warps[gpu::lane_index()] : 0;
    const std::int64_t scanned = inclusive_warp_scan(of_warp);
    std::int64_t offset =
        before_chunk + __shfl_sync(gpu::kAllLanes, scanned - of_warp, warp) + in_warp - own;
    before_chunk += __shfl_sync(gpu::kAllLanes, scanned, gpu::kWarpSize - 1);
    HF_UNROLL
    for (int i = 0; i < kThreadLengths; ++i) {
      if (first + i <= params.sequences)
        params.write(first + i, params.narrowed(first + i, offset, found));
      offset += lengths[i];
    }
    __syncthreads();
  }
  errors.report(found);
}

}  // namespace

void run(const OffsetsParams& params, Call& call) {
  const int threads =
      gpu::threads_for(ceil_div(params.sequences + 1, kThreadLengths), kMostThreads);
  gpu::Launch{.blocks = 1, .threads = threads}.enqueue(call, prefix_sum_kernel, params,
                                                       call.error_sink(reject_length));
}

}  // namespace hyperfuse::jagged::sm80
