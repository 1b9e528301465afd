#include "hstu/attention/sm90/attention_kernel.cuh"

namespace hyperfuse::hstu::sm90 {

template void run_mainloop<BiasMode::relative>(const GpuAttentionParams& problem, Call& call);

}  // namespace hyperfuse::hstu::sm90
