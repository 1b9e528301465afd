#include "hstu/attention/sm80/attention_kernel.cuh"

namespace hyperfuse::hstu::sm80 {

void attend_long(const GpuAttentionParams& problem, Call& call) {
  enqueue_passes<false>(problem, call);
}

}  // namespace hyperfuse::hstu::sm80
