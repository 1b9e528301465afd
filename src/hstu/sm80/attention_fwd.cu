#include "hstu/backends.hpp"
#include "hstu/sm80/attention_kernel.cuh"

namespace hyperfuse::hstu::sm80 {

void forward(const GpuAttentionParams& problem, Call& call) {
  gpu::with_device_type(problem.dtype, [&]<class T>() {
    with_padded_head_size(
        problem, [&]<int kHeadDim>() { enqueue_pass<T, Pass::out, kHeadDim>(problem, call); });
  });
}

}  // namespace hyperfuse::hstu::sm80
