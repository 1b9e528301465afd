#include "gpu/sum_parts.hpp"

#include <algorithm>
#include <bit>
#include <span>

#include "core/layout.hpp"
#include "gpu/reduce.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 16;

// `splits` threads reduce each result; thread s takes parts s, s + splits, and so on.
struct Job {
  PendingSums::Sum sum;
  int splits = 1;
  int width = 1;               // The neighbouring results that a thread takes: 1 or 4.
  std::int64_t end_block = 0;  // Each job's blocks follow those of the job before.
};

struct Jobs {
  Job jobs[PendingSums::kCapacity];
};

// `Value` is float or float4.
template <class T, class Value>
HF_DEVICE void sum_block(const Job& job, std::int64_t block, Value* sums) {
  constexpr int kWidth = std::is_same_v<Value, float4> ? 4 : 1;
  const auto& [parts, one, other] = job.sum;
  const int splits = job.splits;
  const int thread = static_cast<int>(threadIdx.x);
  const int results = kThreads / splits;
  const int split = thread / results;
  const std::int64_t result = (block * results + thread % results) * kWidth;
  const std::int64_t set = result / (one.count + other.count);
  const std::int64_t within = result - set * (one.count + other.count);
  const Segment& segment = within < one.count ? one : other;
  const std::int64_t index = within < one.count ? within : within - one.count;
  const bool exists = set < parts.sets;
  const float* first =
      parts.values + (set * parts.parts + split) * parts.stride + segment.first + index;
  const auto count = static_cast<int>(exists ? ceil_div(parts.parts - split, splits) : 0);
  ptx::pdl_wait_and_trigger();

  sums[thread] = add_in_order<(kWidth > 1 ? kBatch / 2 : kBatch)>(
      reinterpret_cast<const Value*>(first), count, splits * parts.stride / kWidth);
  for (int half = splits / 2; half > 0; half /= 2) {
    __syncthreads();
    if (split < half) sums[thread] += sums[thread + half * results];
  }
  if (!exists || split > 0) return;
  HF_UNROLL
  for (int i = 0; i < kWidth; ++i)
    segment.target.as<T>()[set * segment.count + index + i] =
        static_cast<T>(reinterpret_cast<const float*>(&sums[thread])[i]);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) sum_parts_kernel(const __grid_constant__ Jobs all) {
  __shared__ float4 sums[kThreads];
  int number = 0;
  while (blockIdx.x >= all.jobs[number].end_block) ++number;
  const Job& job = all.jobs[number];
  const std::int64_t block = blockIdx.x - (number > 0 ? all.jobs[number - 1].end_block : 0);
  if (job.width > 1) return sum_block<T>(job, block, sums);
  sum_block<T>(job, block, &sums->x);
}

// Vectors add the same terms in the same order. They pay once there are several waves of blocks,
// and a set has results enough for half a warp.
int width_of(const PendingSums::Sum& sum, int splits) {
  constexpr int kLeastThreads = 1 << 17;
  constexpr int kLeastResults = 64;
  const auto& [parts, one, other] = sum;
  const bool is_whole = (parts.stride | one.first | one.count | other.first | other.count) % 4 == 0;
  const std::int64_t threads = parts.sets * (one.count + other.count) * splits;
  return is_whole && is_aligned(parts.values) && threads >= kLeastThreads &&
                 one.count + other.count >= kLeastResults
             ? 4
             : 1;
}

void enqueue_sums(std::span<const PendingSums::Sum> sums, int most_splits, DType dtype,
                  Call& call) {
  Jobs all{};
  std::int64_t blocks = 0;
  for (int number = 0; const PendingSums::Sum& sum : sums) {
    const auto splits = static_cast<int>(std::bit_floor<std::uint64_t>(
        std::clamp<std::int64_t>(sum.parts.parts / kBatch, 1, most_splits)));
    const int width = width_of(sum, splits);
    blocks +=
        ceil_div(sum.parts.sets * (sum.one.count + sum.other.count), kThreads / splits * width);
    all.jobs[number++] = {sum, splits, width, blocks};
  }
  with_device_type(dtype, [&]<class T>() {
    Launch{.blocks = blocks, .threads = kThreads}.enqueue(call, sum_parts_kernel<T>, all);
  });
}

}  // namespace

void sum_parts(const Parts& parts, Segment one, Segment other, Call& call, DType dtype) {
  enqueue_sums(std::array{PendingSums::Sum{parts, one, other}}, kThreads, dtype, call);
}

void PendingSums::enqueue(Call& call) const {
  if (count_ > 0) enqueue_sums(std::span(sums_).first(count_), kThreads, DType::float32, call);
}

void sum_parts_in_order(const Parts& parts, OutputPtr target, DType dtype, Call& call) {
  enqueue_sums(std::array{PendingSums::Sum{parts, {target, 0, parts.stride}, {}}}, 1, dtype, call);
}

}  // namespace hyperfuse::gpu
