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
inline constexpr int kBlockUnits = kThreads * kThreadUnits;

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

template <class Params, class Unit>
__global__ void __launch_bounds__(kThreads, 4)
    copy_rows_kernel(const __grid_constant__ Params params, const ErrorSink errors) {
  __shared__ RowCopy copies[kBlockUnits];
  ptx::pdl_wait_and_trigger();
  for (std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
       index <= params.sequences; index += std::int64_t{gridDim.x} * kThreads)
    errors.report(params.visit_offset(static_cast<int>(index)));

  // Finds the source and the target of each row that the block touches.
  const auto row_units = static_cast<unsigned>(params.row_bytes / sizeof(Unit));
  const std::int64_t first = std::int64_t{blockIdx.x} * kBlockUnits;
  const auto units = static_cast<unsigned>(
      min(params.result_rows() * row_units - first, std::int64_t{kBlockUnits}));
  if (units == 0) return;
  const std::int64_t first_row = first / row_units;
  const auto first_column = static_cast<unsigned>(first - first_row * row_units);
  for (unsigned row = threadIdx.x; row <= (first_column + units - 1) / row_units; row += kThreads)
    copies[row] = params.copy_of(first_row + row);
  __syncthreads();

  // All of a thread's loads are in flight before its first store.
  Unit values[kThreadUnits] = {};
  Unit* targets[kThreadUnits] = {};  // NOLINT(misc-const-correctness): they are written through.
  HF_UNROLL
  for (int i = 0; i < kThreadUnits; ++i) {
    const unsigned unit = i * kThreads + threadIdx.x;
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

template <class Params>
void enqueue_copies(const Params& params, Call& call) {
  const auto enqueue = [&]<class Unit>() {
    // Even an empty result takes a block, which visits the offsets.
    const std::int64_t units = params.result_rows() * (params.row_bytes / sizeof(Unit));
    gpu::Launch{.blocks = std::max<std::int64_t>(ceil_div(units, kBlockUnits), 1),
                .threads = kThreads}
        .enqueue(call, copy_rows_kernel<Params, Unit>, params, call.error_sink(params.reject));
  };
  const int unit_bytes = 1 << std::countr_zero(params.places | params.row_bytes | kAlignment);
  if (unit_bytes == kAlignment) return enqueue.template operator()<uint4>();
  with_bits_type(unit_bytes, enqueue);
}

}  // namespace hyperfuse::jagged::sm80
