#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "gpu/launch.cuh"
#include "hstu/backends.hpp"

namespace hyperfuse::hstu {
namespace {

constexpr int kThreads = 256;

struct View {
  const void* data;
  std::int64_t strides[3];
  std::int64_t head_rows;  // rows times heads
  int heads, width;
};

// A thread for each 16-byte unit, and as many whole rows to a block as fit.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    padded_copy_kernel(const View view, uint4* target, int units) {
  constexpr int kCount = kAlignment / sizeof(Bits);
  ptx::pdl_wait_and_trigger();
  const auto thread = static_cast<int>(threadIdx.x);
  const int rows = kThreads / units;
  const int row = static_cast<int>(blockIdx.x) * rows + thread / units;
  if (thread / units >= rows || row >= view.head_rows) return;
  const int unit = thread % units;
  const Bits* source = static_cast<const Bits*>(view.data) + row / view.heads * view.strides[0] +
                       row % view.heads * view.strides[1];
  std::uint32_t words[4] = {};
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int column = unit * kCount + i;
    const std::uint32_t bits = column < view.width ? source[column * view.strides[2]] : 0;
    words[i * 4 / kCount] |= bits << (i * 8 * sizeof(Bits) % 32);
  }
  target[std::int64_t{row} * units + unit] = {words[0], words[1], words[2], words[3]};
}

}  // namespace

HeadRows padded_copy(const Input& tensor, Call& call) {
  const View view{.data = tensor.data,
                  .strides = {stride_of(tensor, 0), stride_of(tensor, 1), stride_of(tensor, 2)},
                  .head_rows = tensor.sizes[0] * tensor.sizes[1],
                  .heads = static_cast<int>(tensor.sizes[1]),
                  .width = static_cast<int>(tensor.sizes[2])};
  const int per_unit = kAlignment / size_of(tensor.dtype);
  const int units = ceil_div(view.width, per_unit);
  auto* target = call.scratch<uint4>(view.head_rows * units);
  gpu::Launch{.blocks = ceil_div(view.head_rows, kThreads / units), .threads = kThreads}.enqueue(
      call, per_unit == 8 ? padded_copy_kernel<std::uint16_t> : padded_copy_kernel<std::uint32_t>,
      view, target, units);
  const std::int64_t pitch = units * per_unit;
  return {target, view.heads * pitch, pitch};
}

}  // namespace hyperfuse::hstu
