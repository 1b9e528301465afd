#include "gpu/exact_sums.hpp"

#include <algorithm>
#include <bit>

#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse::gpu {
namespace {

constexpr int kEntriesPerBlock = 8;

HF_HOST_DEVICE int blocks_for(const ExactResult& result) {
  return ceil_div(result.sums.entries, kEntriesPerBlock);
}

__global__ void __launch_bounds__(kEntriesPerBlock* ExactSums::kBins)
    write_kernel(const ExactResult one, const ExactResult other, const Factor factor) {
  const bool is_of_one = blockIdx.x < static_cast<unsigned>(blocks_for(one));
  const ExactResult result = is_of_one ? one : other;
  const ExactSums& sums = result.sums;
  __shared__ double totals[ExactSums::kBins][kEntriesPerBlock];
  ptx::pdl_wait_and_trigger();
  const unsigned bin = threadIdx.x / kEntriesPerBlock;
  const unsigned column = threadIdx.x % kEntriesPerBlock;
  const unsigned entry =
      (blockIdx.x - (is_of_one ? 0 : blocks_for(one))) * kEntriesPerBlock + column;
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
  with_entry_type<false>(result.dtype, [&]<class T>() {
    result.target.as<T>()[entry] =
        static_cast<T>(total * factor.number * (factor.value == nullptr ? 1 : *factor.value));
  });
}

}  // namespace

ExactSums plan_exact_sums(int entries, Call& call) {
  const auto copies = static_cast<int>(std::bit_floor<unsigned>(std::clamp(8192 / entries, 1, 32)));
  ExactSums sums{nullptr, entries, copies};
  sums.bins = call.scratch<double>(sums.size());
  return sums;
}

void write_exact_sums(const ExactResult& one, const ExactResult& other, Factor factor, Call& call) {
  if (!one.sums && !other.sums) return;
  Launch{.blocks = blocks_for(one) + blocks_for(other),
         .threads = kEntriesPerBlock * ExactSums::kBins}
      .enqueue(call, write_kernel, one, other, factor);
}

}  // namespace hyperfuse::gpu
