#include "hstu/attention/sm80/attention_kernel.cuh"

namespace hyperfuse::hstu::sm80 {

void attend_general(const GpuAttentionParams& problem, Call& call) {
  enqueue_passes<true>(problem, call);
}

}  // namespace hyperfuse::hstu::sm80
