#include "hstu/attention/sm80/attention_kernel.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

template <class T, int kHeadDim>
void enqueue_passes(const GpuAttentionParams& problem, Call& call) {
  // These kernels take any bias at run time.
  for_backward_passes<Backend::cuda, kHeadDim, BiasMode::dense>(
      [&]<Pass kPass>() { enqueue_pass<T, kPass, kHeadDim>(problem, call); });
}

}  // namespace

void backward(const GpuAttentionParams& problem, Call& call) {
  with_types<Backend::cuda>(
      problem, [&]<class T, int kHeadDim>() { enqueue_passes<T, kHeadDim>(problem, call); });
}

}  // namespace hyperfuse::hstu::sm80
