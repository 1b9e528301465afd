// A prefix sum, in which each block takes a run of lengths a chunk at a time. With several blocks,
// an earlier launch adds up each one's run.
#include "gpu/launch.cuh"
#include "jagged/lengths_to_offsets/params.hpp"

namespace hyperfuse::jagged::sm80 {

namespace {

constexpr int kThreads = 256;
constexpr int kThreadLengths = 4;
constexpr int kChunk = kThreads * kThreadLengths;
constexpr int kMostBlocks = 256;
constexpr int kChunksOfOneBlock = 2;  // These take less time than a second launch.

// Returns the sum over this lane and those before it.
HF_DEVICE std::int64_t inclusive_warp_scan(std::int64_t value) {
  HF_UNROLL
  for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
    const std::int64_t earlier = __shfl_up_sync(gpu::kAllLanes, value, distance);
    if (gpu::lane_index() >= distance) value += earlier;
  }
  return value;
}

// Writes the offsets, or else only the block's entry of `block_sums`.
template <bool kWritesOffsets>
__global__ void __launch_bounds__(kThreads)
    prefix_sum_kernel(const OffsetsParams params, const int block_lengths,
                      std::int64_t* const block_sums, const ErrorSink errors) {
  constexpr int kWarps = kThreads / gpu::kWarpSize;
  __shared__ std::int64_t of_warps[kWarps];
  ptx::pdl_wait_and_trigger();
  const int warp = gpu::warp_index();
  const auto block = static_cast<int>(blockIdx.x);

  // Every warp adds up the earlier blocks' sums for itself.
  std::int64_t before_chunk = 0;
  if constexpr (kWritesOffsets) {
    for (int i = gpu::lane_index(); i < block; i += gpu::kWarpSize) before_chunk += block_sums[i];
    before_chunk =
        __shfl_sync(gpu::kAllLanes, inclusive_warp_scan(before_chunk), gpu::kWarpSize - 1);
  }

  BadValue found;
  const int end = smaller((block + 1) * block_lengths, params.sequences + 1);
  for (int chunk = block * block_lengths; chunk < end; chunk += kChunk) {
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
    const std::int64_t of_warp = gpu::lane_index() < kWarps ? of_warps[gpu::lane_index()] : 0;
    const std::int64_t scanned = inclusive_warp_scan(of_warp);
    std::int64_t offset =
        before_chunk + __shfl_sync(gpu::kAllLanes, scanned - of_warp, warp) + in_warp - own;
    before_chunk += __shfl_sync(gpu::kAllLanes, scanned, gpu::kWarpSize - 1);
    HF_UNROLL
    for (int i = 0; i < kThreadLengths; ++i) {
      if (kWritesOffsets && first + i < end)
        params.write(first + i, params.narrowed(first + i, offset, found));
      offset += lengths[i];
    }
    __syncthreads();
  }
  if constexpr (kWritesOffsets) {
    errors.report(found);
  } else if (threadIdx.x == 0) {
    block_sums[block] = before_chunk;
  }
}

}  // namespace

void run(const OffsetsParams& params, Call& call) {
  const int chunks = ceil_div(params.sequences + 1, kChunk);
  const int block_chunks = chunks <= kChunksOfOneBlock ? chunks : ceil_div(chunks, kMostBlocks);
  const int blocks = ceil_div(chunks, block_chunks);
  auto* const block_sums = call.scratch<std::int64_t>(blocks > 1 ? blocks : 0);
  const auto enqueue = [&](auto kernel) {
    gpu::Launch{.blocks = blocks, .threads = kThreads}.enqueue(
        call, kernel, params, block_chunks * kChunk, block_sums, call.error_sink(reject_length));
  };
  if (blocks > 1) enqueue(prefix_sum_kernel<false>);
  enqueue(prefix_sum_kernel<true>);
}

}  // namespace hyperfuse::jagged::sm80
