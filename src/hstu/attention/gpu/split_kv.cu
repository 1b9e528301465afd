#include "hstu/attention/gpu/split_kv.hpp"

#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse::hstu {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;

// A block for each head of each sequence.
template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ GpuAttentionParams problem, const SplitKvPartials sums,
                   const int* scheduled_tiles) {
  ptx::pdl_wait_and_trigger();
  const bool is_scheduled = *scheduled_tiles > 0;  // Another sequence's offsets may be bad.
  const auto head = static_cast<int>(blockIdx.x % problem.heads);
  Sequence sequence{};
  const auto index = static_cast<int>(blockIdx.x / problem.heads);
  if (problem.batch.read(index, sequence) != SequenceError::none || !is_scheduled) return;
  const int splits = num_splits(sequence, sums.queries);
  if (splits == 1) return;
  const int count = (sequence.length - sequence.first_query) * sums.width;
  for (int at = static_cast<int>(threadIdx.x) * kRun; at < count; at += kThreads * kRun) {
    float total[kRun] = {};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const auto part = gpu::load<kRun>(sums.at(sequence, split, head, problem.heads) + at);
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) total[i] += part[i];
    }
    const int row = sequence.q_row_offset + sequence.first_query + at / sums.width;
    const int column = at % sums.width;
    T* out = AttentionParams::row_of<T>(problem.out, problem.v_size, row, head) + column;
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (column + i < problem.v_size) out[i] = static_cast<T>(total[i]);
    }
  }
}

}  // namespace

void combine_splits(const GpuAttentionParams& problem, const SplitKvPartials& sums,
                    const int* scheduled_tiles, Call& call) {
  const gpu::Launch launch{.blocks = std::int64_t{problem.batch.sequences} * problem.heads,
                           .threads = kThreads};
  gpu::with_device_type(problem.dtype, [&]<class T>() {
    launch.enqueue(call, combine_kernel<T>, problem, sums, scheduled_tiles);
  });
}

}  // namespace hyperfuse::hstu
