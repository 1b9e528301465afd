#include "hstu/backends.hpp"
#include "hstu/sm80/attention_kernel.cuh"

namespace hyperfuse::hstu::cuda {

void forward(const Attention& problem, Call& call) {
  gpu::with_device_type(problem.dtype, [&]<class T>() {
    with_padded_size(problem,
                     [&]<int kSize>() { enqueue_sweep<T, Pass::out, kSize>(problem, call); });
  });
}

}  // namespace hyperfuse::hstu::cuda
