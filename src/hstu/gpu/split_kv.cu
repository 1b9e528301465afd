#include "hstu/gpu/split_kv.hpp"

#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse::hstu {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;

// A block for each head of each sequence.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_slices_kernel(const __grid_constant__ Attention problem, const SliceSums sums) {
  gpu::await_previous_kernel();
  const auto head = static_cast<int>(blockIdx.x % problem.heads);
  Sequence sequence{};
  if (problem.batch.read(static_cast<int>(blockIdx.x / problem.heads), sequence) != Fault::none) {
    return;
  }
  const int slices = slices_of(sequence, sums.queries);
  if (slices == 1) return;
  const int count = (sequence.length - sequence.first_query) * sums.width;
  for (int at = static_cast<int>(threadIdx.x) * kRun; at < count; at += kThreads * kRun) {
    float total[kRun] = {};
#pragma unroll 4
    for (int slice = 0; slice < slices; ++slice) {
      const auto part = gpu::load<kRun>(sums.at(sequence, slice, head, problem.heads) + at);
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) total[i] += part[i];
    }
    const int row = sequence.query_shift + sequence.first_query + at / sums.width;
    const int column = at % sums.width;
    T* out = problem.row_of<T>(problem.out, problem.v_size, row, head) + column;
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (column + i < problem.v_size) out[i] = static_cast<T>(total[i]);
    }
  }
}

}  // namespace

void add_slices(const Attention& problem, const SliceSums& sums, Call& call) {
  const gpu::Launch launch{.blocks = std::int64_t{problem.batch.sequences} * problem.heads,
                           .threads = kThreads};
  gpu::with_device_type(
      problem.dtype, [&]<class T>() { launch.enqueue(call, add_slices_kernel<T>, problem, sums); });
}

}  // namespace hyperfuse::hstu
