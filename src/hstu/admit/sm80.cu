// The kernels of hstu/admit/params.hpp.
#include <algorithm>

#include "core/check.hpp"
#include "hstu/admit/params.hpp"
#include "hstu/common/gpu/checksum.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / gpu::kWarpSize;
constexpr int kChecksumThreads = 1024;
// These keep 512 KB in flight, which fills PCIe, and leave the other SMs to the model.
constexpr int kCopyBlocks = 16, kCopyThreads = 512, kCopyWords = 8;

// As many as one launch takes.
struct SomeTensors {
  static constexpr int kMost = 64;

  int first, count;
  Bytes tensors[kMost];
  // The 16-byte units of this tensor and those before it.
  std::int64_t ends[kMost];
};

void for_some(std::span<const Bytes> tensors, const auto& body) {
  int first = 0;
  do {
    SomeTensors some{};
    some.first = first;
    some.count = std::min(SomeTensors::kMost, static_cast<int>(tensors.size()) - first);
    for (int i = 0; i < some.count; ++i) {
      some.tensors[i] = tensors[first + i];
      some.ends[i] = (i > 0 ? some.ends[i - 1] : 0) + ceil_div(some.tensors[i].count, kAlignment);
    }
    body(some);
    first += SomeTensors::kMost;
  } while (first < std::ssize(tensors));
}

// The grid strides over all the tensors as one, so a small tensor costs no latency of its own.
__global__ void __launch_bounds__(kChecksumThreads)
    checksum_kernel(const __grid_constant__ SomeTensors some, std::int64_t seed,
                    std::int64_t* parts) {
  __shared__ std::uint64_t of_warps[kChecksumThreads / gpu::kWarpSize];
  ptx::pdl_wait_and_trigger();
  std::uint64_t sum = 0;
  std::int64_t at = blockIdx.x * kChecksumThreads + threadIdx.x;
  for (int i = 0; i < some.count; ++i) {
    const Bytes bytes = some.tensors[i];
    const int tensor = some.first + i;
    const std::int64_t begin = i > 0 ? some.ends[i - 1] : 0;
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(bytes.data) % kAlignment == 0;
    const std::int64_t whole = is_aligned ? bytes.count / kAlignment : 0;
    for (; at < some.ends[i]; at += kChecksumParts * kChecksumThreads) {
      const std::int64_t unit = at - begin;
      if (unit < whole) {
        const uint4 words = __ldg(static_cast<const uint4*>(bytes.data) + unit);
        sum += checksum_term(words.x, words.y, tensor, 2 * unit) +
               checksum_term(words.z, words.w, tensor, 2 * unit + 1);
        continue;
      }
      for (std::int64_t word = 2 * unit; word < 2 * unit + 2 && 8 * word < bytes.count; ++word)
        sum += checksum_term_at(bytes.data, bytes.count, tensor, word);
    }
  }
  sum = sum_over_warp(sum);
  if (gpu::lane_index() == 0) of_warps[threadIdx.x / gpu::kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x >= gpu::kWarpSize) return;
  sum = sum_over_warp(of_warps[threadIdx.x]);
  if (threadIdx.x > 0) return;
  const std::int64_t start = blockIdx.x == 0 ? seed : 0;
  const std::int64_t earlier = some.first > 0 ? parts[blockIdx.x] : start;
  parts[blockIdx.x] = static_cast<std::int64_t>(sum + earlier);
}

// A block takes one page of one pool at a time.
__global__ void __launch_bounds__(kThreads)
    clear_pages_kernel(const __grid_constant__ SomeTensors some, const int* numbers,
                       std::int64_t count, std::int64_t pages) {
  ptx::pdl_wait_and_trigger();
  for (std::int64_t task = blockIdx.x; task < count * some.count; task += gridDim.x) {
    const Bytes first = some.tensors[task % some.count];
    const int page = numbers[task / some.count];
    if (page < 0 || page >= pages) continue;
    auto* words = static_cast<std::uint64_t*>(first.data) + page * (first.count / 8);
    for (std::int64_t i = threadIdx.x; i < first.count / 8; i += kThreads) words[i] = 0;
  }
}

struct HostPools {
  std::uint64_t* first_pages[SomeTensors::kMost];
};

// One warp's work. All of a step's loads come before its stores, so the two pages may be swapped.
template <bool kToDevice, bool kToHost>
__device__ void copy_page(std::uint64_t* page, std::uint64_t* twin, std::int64_t words) {
  for (std::int64_t first = gpu::lane_index(); first < words;
       first += kCopyWords * gpu::kWarpSize) {
    std::uint64_t of_page[kCopyWords];
    std::uint64_t of_twin[kCopyWords];
    HF_UNROLL
    for (int i = 0; i < kCopyWords; ++i) {
      const std::int64_t at = first + i * gpu::kWarpSize;
      of_page[i] = kToHost && at < words ? page[at] : 0;
      of_twin[i] = kToDevice && at < words ? twin[at] : 0;
    }
    HF_UNROLL
    for (int i = 0; i < kCopyWords; ++i) {
      const std::int64_t at = first + i * gpu::kWarpSize;
      if (kToHost && at < words) twin[at] = of_page[i];
      if (kToDevice && at < words) page[at] = of_twin[i];
    }
  }
}

// It addresses the host's memory itself, so scattered pages need no staging buffer.
template <bool kToDevice, bool kToHost>
__global__ void __launch_bounds__(kCopyThreads, 1)
    copy_pages_kernel(const __grid_constant__ SomeTensors some,
                      const __grid_constant__ HostPools host, const PagePair* numbers,
                      std::int64_t count, PagePair pages) {
  constexpr int kBlockWarps = kCopyThreads / gpu::kWarpSize;
  ptx::pdl_wait_and_trigger();
  for (std::int64_t task = blockIdx.x * kBlockWarps + gpu::warp_index(); task < count * some.count;
       task += kCopyBlocks * kBlockWarps) {
    const Bytes first = some.tensors[task / count];
    const PagePair pair = numbers[task % count];
    if (!are_within(pair, pages)) continue;
    const std::int64_t words = first.count / 8;
    copy_page<kToDevice, kToHost>(static_cast<std::uint64_t*>(first.data) + pair.device * words,
                                  host.first_pages[task / count] + pair.host * words, words);
  }
}

std::uint64_t* address_on_gpu(const void* pinned) {
  cudaPointerAttributes attributes{};
  if (cudaPointerGetAttributes(&attributes, pinned) != cudaSuccess ||
      attributes.type != cudaMemoryTypeHost)
    reject("host_pools", "pinned memory", "other memory");
  return static_cast<std::uint64_t*>(attributes.devicePointer);
}

// A warp takes one sequence at a time. Each block checks all offsets for itself, since a bad one
// anywhere leaves every sequence's rows in doubt.
__global__ void __launch_bounds__(kThreads, 1)
    admit_kernel(const __grid_constant__ AdmitParams problem, const ErrorSink errors) {
  ptx::pdl_wait_and_trigger();
  const Batch& batch = problem.batch;
  const Block* open = problem.open_block();
  const std::int64_t writer = checksum_of(problem.checksum);
  BadValue of_offsets{};
  for (auto index = static_cast<int>(threadIdx.x); index < batch.sequences && !of_offsets;
       index += kThreads)
    of_offsets = bad_offsets(Bad::offsets_of_x, batch.seq_offsets, index, batch.query_rows);
  errors.report(of_offsets);
  const bool has_rows = __syncthreads_or(of_offsets.kind) == 0;
  for (int index = static_cast<int>(blockIdx.x) * kWarps + gpu::warp_index();
       index < problem.count(open); index += static_cast<int>(gridDim.x) * kWarps) {
    BadValue found{};
    if (has_rows)
      found = problem.bad_sequence(open, index, writer, gpu::lane_index(), gpu::kWarpSize);
    errors.report(found);
    const bool is_bad = gpu::warp_any(!has_rows || found);
    if (gpu::lane_index() == 0) problem.write(open, index, writer, is_bad);
  }
}

}  // namespace

void checksum(const std::vector<Bytes>& tensors, std::int64_t seed, std::int64_t* parts,
              Call& call) {
  for_some(tensors, [&](const SomeTensors& some) {
    gpu::Launch{.blocks = kChecksumParts, .threads = kChecksumThreads}.enqueue(
        call, checksum_kernel, some, seed, parts);
  });
}

void run(const ClearPagesParams& params, Call& call) {
  const std::int64_t count = std::ssize(params.numbers);
  const std::int64_t most = std::int64_t{8} * gpu::multiprocessors(call.device());
  for_some(params.first_pages, [&](const SomeTensors& some) {
    gpu::Launch{.blocks = std::min(count * some.count, most), .threads = kThreads}.enqueue(
        call, clear_pages_kernel, some, params.numbers.data(), count, params.pages);
  });
}

void run(const CopyPagesParams& params, Call& call) {
  const auto one_way =
      params.to_host ? copy_pages_kernel<false, true> : copy_pages_kernel<true, false>;
  const auto kernel = params.to_device && params.to_host ? copy_pages_kernel<true, true> : one_way;
  if (!params.to_device && !params.to_host) return;
  for_some(params.first_pages, [&](const SomeTensors& some) {
    HostPools host{};
    for (int i = 0; i < some.count; ++i)
      host.first_pages[i] = address_on_gpu(params.first_host_pages[some.first + i].data);
    gpu::Launch{.blocks = kCopyBlocks, .threads = kCopyThreads}.enqueue(
        call, kernel, some, host, params.numbers.data(), std::ssize(params.numbers), params.pages);
  });
}

void run(const AdmitParams& problem, Call& call) {
  const int blocks =
      std::clamp(ceil_div(problem.batch.sequences, kWarps), 1, gpu::multiprocessors(call.device()));
  gpu::Launch{.blocks = blocks, .threads = kThreads}.enqueue(call, admit_kernel, problem,
                                                             call.error_sink(reject_value));
}

}  // namespace hyperfuse::hstu::sm80
