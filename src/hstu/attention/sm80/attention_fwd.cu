#include "hstu/attention/sm80/attention_kernel.cuh"

namespace hyperfuse::hstu::sm80 {

void forward(const GpuAttentionParams& problem, Call& call) {
  with_types<Backend::cuda>(problem, [&]<class T, int kHeadDim>() {
    enqueue_pass<T, Pass::out, kHeadDim>(problem, call);
  });
}

}  // namespace hyperfuse::hstu::sm80
