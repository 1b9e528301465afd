#include "hstu/sm90/attention.hpp"

#include "hstu/backends.hpp"

namespace hyperfuse::hstu::sm90 {
namespace {

template <class Body>
void with_kernels(const GpuAttentionParams& problem, Body body) {
  switch (bias_mode_of(problem)) {
    case BiasMode::none:
      return body(AttentionKernels<BiasMode::none>{});
    case BiasMode::relative:
      return body(AttentionKernels<BiasMode::relative>{});
    case BiasMode::dense:
      return body(AttentionKernels<BiasMode::dense>{});
  }
}

}  // namespace

void forward(const GpuAttentionParams& problem, Call& call) {
  with_kernels(problem, [&](auto kernels) { kernels.forward(problem, call); });
}

void backward(const GpuAttentionParams& problem, Call& call) {
  with_kernels(problem, [&](auto kernels) { kernels.backward(problem, call); });
}

}  // namespace hyperfuse::hstu::sm90
