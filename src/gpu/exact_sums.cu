#include "gpu/exact_sums.hpp"

#include <algorithm>
#include <bit>

#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse::gpu {
namespace {

constexpr int kEntriesPerBlock = 8;

template <class T>
__global__ void __launch_bounds__(kEntriesPerBlock* ExactSums::kBins)
    write_kernel(const ExactSums sums, const Factor factor, T* target) {
  __shared__ double totals[ExactSums::kBins][kEntriesPerBlock];
  ptx::pdl_wait_and_trigger();
  const unsigned bin = threadIdx.x / kEntriesPerBlock;
  const unsigned column = threadIdx.x % kEntriesPerBlock;
  const unsigned entry = blockIdx.x * kEntriesPerBlock + column;
  const bool exists = entry < static_cast<unsigned>(sums.entries);
  double total = 0;
#pragma unroll 8
  for (int copy = 0; exists && copy < sums.copies; ++copy) {
    total += sums.bins[(copy * ExactSums::kBins + bin) * sums.entries + entry];
  }
  totals[bin][column] = total;
  __syncthreads();
  if (bin > 0 || !exists) return;
  for (int higher = 1; higher < ExactSums::kBins; ++higher) total += totals[higher][column];
  target[entry] =
      static_cast<T>(total * factor.number * (factor.value == nullptr ? 1 : *factor.value));
}

}  // namespace

ExactSums plan_exact_sums(int entries, Call& call) {
  const auto copies = static_cast<int>(std::bit_floor<unsigned>(std::clamp(8192 / entries, 1, 32)));
  ExactSums sums{nullptr, entries, copies};
  sums.bins = call.scratch<double>(sums.size());
  return sums;
}

void write_exact_sums(const ExactSums& sums, Factor factor, OutputPtr target, DType dtype,
                      Call& call) {
  const Launch launch{.blocks = ceil_div(sums.entries, kEntriesPerBlock),
                      .threads = kEntriesPerBlock * ExactSums::kBins};
  with_device_type(dtype, [&]<class T>() {
    launch.enqueue(call, write_kernel<T>, sums, factor, target.as<T>());
  });
}

}  // namespace hyperfuse::gpu
