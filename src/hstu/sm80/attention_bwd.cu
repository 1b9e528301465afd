#include "hstu/backends.hpp"
#include "hstu/sm80/attention_kernel.cuh"

namespace hyperfuse::hstu::cuda {
namespace {

template <class T, int kSize>
void enqueue_passes(const Attention& problem, Call& call) {
  for_backward_passes<(kSize <= 128)>(
      [&]<Pass kPass>() { enqueue_sweep<T, kPass, kSize>(problem, call); });
}

}  // namespace

void backward(const Attention& problem, Call& call) {
  gpu::with_device_type(problem.dtype, [&]<class T>() {
    with_padded_size(problem, [&]<int kSize>() { enqueue_passes<T, kSize>(problem, call); });
  });
}

}  // namespace hyperfuse::hstu::cuda
