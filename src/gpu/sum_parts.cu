#include "gpu/sum_parts.hpp"

#include <algorithm>
#include <bit>

#include "gpu/reduce.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 16;

// `splits` threads reduce each result; thread s takes parts s, s + splits, and so on.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_parts_kernel(Parts parts, Segment one, Segment other, int splits) {
  __shared__ float sums[kThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const int results = kThreads / splits;
  const int split = thread / results;
  const std::int64_t result = std::int64_t{blockIdx.x} * results + thread % results;
  const std::int64_t set = result / (one.count + other.count);
  const std::int64_t within = result - set * (one.count + other.count);
  const Segment segment = within < one.count ? one : other;
  const std::int64_t index = within < one.count ? within : within - one.count;
  ptx::pdl_wait_and_trigger();

  const bool exists = set < parts.sets;
  const float* first =
      parts.values + (set * parts.parts + split) * parts.stride + segment.first + index;
  const auto count = static_cast<int>(exists ? ceil_div(parts.parts - split, splits) : 0);
  sums[thread] = add_in_order<kBatch>(first, count, splits * parts.stride);
  for (int half = splits / 2; half > 0; half /= 2) {
    __syncthreads();
    if (split < half) sums[thread] += sums[thread + half * results];
  }
  if (exists && split == 0)
    segment.target.as<T>()[set * segment.count + index] = static_cast<T>(sums[thread]);
}

template <class T>
void enqueue(const Parts& parts, Segment one, Segment other, int splits, Call& call) {
  Launch{.blocks = ceil_div(parts.sets * (one.count + other.count), kThreads / splits),
         .threads = kThreads}
      .enqueue(call, sum_parts_kernel<T>, parts, one, other, splits);
}

}  // namespace

void sum_parts(const Parts& parts, Segment one, Segment other, Call& call, DType dtype) {
  const auto splits = static_cast<int>(
      std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(parts.parts / kBatch, 1, kThreads)));
  with_device_type(dtype, [&]<class T>() { enqueue<T>(parts, one, other, splits, call); });
}

void sum_parts_in_order(const Parts& parts, OutputPtr target, DType dtype, Call& call) {
  with_device_type(dtype,
                   [&]<class T>() { enqueue<T>(parts, {target, 0, parts.stride}, {}, 1, call); });
}

}  // namespace hyperfuse::gpu
