#include "hstu/sm90/attention_kernel.cuh"

template struct hyperfuse::hstu::sm90::AttentionKernels<hyperfuse::hstu::BiasMode::relative>;
