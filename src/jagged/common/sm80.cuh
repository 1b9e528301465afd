// Copies in *units*: the most bytes, up to 16, that divide every row and address. A block writes a
// run of the results' units, whatever rows they lie in.
#pragma once

#include <algorithm>
#include <bit>

#include "core/dtype.hpp"
#include "gpu/launch.cuh"
#include "jagged/common/params.hpp"

namespace hyperfuse::jagged::sm80 {

inline constexpr int kThreads = 256;
inline constexpr int kThreadUnits = 4;
inline constexpr int kStepUnits = kThreads * kThreadUnits;

// Returns the unit of a row of fill that starts at this byte.
template <class Unit>
HF_DEVICE Unit fill_at(const CopyRows& params, unsigned byte) {
  if (params.fill == nullptr) return {};
  const auto period = static_cast<unsigned>(params.fill_bytes);
  std::byte bytes[sizeof(Unit)];
  byte %= period;
  HF_UNROLL
  for (unsigned i = 0; i < sizeof(Unit); ++i) {
    bytes[i] = params.fill[byte];
    byte = byte + 1 < period ? byte + 1 : 0;
  }
  Unit unit;
  memcpy(&unit, bytes, sizeof(unit));
  return unit;
}

// A block copies `block_units`, which lie in at most kStepUnits rows.
template <class Params, class Unit>
__global__ void __launch_bounds__(kThreads, 4)
    copy_rows_kernel(const __grid_constant__ Params params, const std::int64_t block_units,
                     const ErrorSink errors) {
  __shared__ RowCopy copies[kStepUnits];
  ptx::pdl_wait_and_trigger();
  for (std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
       index <= params.sequences; index += std::int64_t{gridDim.x} * kThreads)
    errors.report(params.visit_offset(static_cast<int>(index)));

  // Finds the source and the target of each row that the block touches.
  const auto row_units = static_cast<unsigned>(params.row_bytes / sizeof(Unit));
  const std::int64_t first = blockIdx.x * block_units;
  const auto units =
      static_cast<unsigned>(min(params.result_rows() * row_units - first, block_units));
  if (units == 0) return;
  const std::int64_t first_row = first / row_units;
  const auto first_column = static_cast<unsigned>(first - first_row * row_units);
  for (unsigned row = threadIdx.x; row <= (first_column + units - 1) / row_units; row += kThreads)
    copies[row] = params.copy_of(first_row + row);
  __syncthreads();

  HF_NO_UNROLL
  for (unsigned own = threadIdx.x; own < units; own += kStepUnits) {
    // All of a step's loads are in flight before its first store.
    Unit values[kThreadUnits] = {};
    Unit* targets[kThreadUnits] = {};  // NOLINT(misc-const-correctness): they are written through.
    HF_UNROLL
    for (int i = 0; i < kThreadUnits; ++i) {
      const unsigned unit = i * kThreads + own;
      if (unit >= units) continue;
      const RowCopy copy = copies[(first_column + unit) / row_units];
      const unsigned byte = (first_column + unit) % row_units * sizeof(Unit);
      targets[i] = reinterpret_cast<Unit*>(copy.target + byte);
      values[i] = copy.source != nullptr ? *reinterpret_cast<const Unit*>(copy.source + byte)
                                         : fill_at<Unit>(params, byte);
    }
    HF_UNROLL
    for (int i = 0; i < kThreadUnits; ++i) {
      if (targets[i] != nullptr) *targets[i] = values[i];
    }
  }
}

template <class Params>
void enqueue_copies(const Params& params, Call& call) {
  const auto enqueue = [&]<class Unit>() {
    const std::int64_t row_units = params.row_bytes / sizeof(Unit);
    const std::int64_t units = params.result_rows() * row_units;
    // No bytes move while a block searches, so a large copy takes several steps for each search.
    constexpr std::int64_t kMostSteps = 4;
    constexpr std::int64_t kLeastBlocks = 2048;
    const std::int64_t steps = std::min(row_units / 2, units / (kLeastBlocks * kStepUnits));
    const std::int64_t block_units = std::clamp<std::int64_t>(steps, 1, kMostSteps) * kStepUnits;
    // Even an empty result takes a block, which visits the offsets.
    gpu::Launch{.blocks = std::max<std::int64_t>(ceil_div(units, block_units), 1),
                .threads = kThreads}
        .enqueue(call, copy_rows_kernel<Params, Unit>, params, block_units,
                 call.error_sink(params.reject));
  };
  const int unit_bytes = 1 << std::countr_zero(params.places | params.row_bytes | kAlignment);
  if (unit_bytes == kAlignment) return enqueue.template operator()<uint4>();
  with_bits_type(unit_bytes, enqueue);
}

}  // namespace hyperfuse::jagged::sm80
