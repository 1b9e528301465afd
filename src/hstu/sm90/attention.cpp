#include "hstu/sm90/attention.hpp"

#include "hstu/backends.hpp"

namespace hyperfuse::hstu::sm90 {
namespace {

template <BiasMode kBiasMode>
void run_mainloop(const GpuAttentionParams& problem, Call& call) {
  using Kernels = AttentionKernels<kBiasMode>;
  (problem.is_backward ? Kernels::backward : Kernels::forward)(problem, call);
}

}  // namespace

void attend(GpuAttentionParams problem, Call& call) {
  if (loads_bias_by_tma(problem)) return attend_with_dense_bias(problem, call);
  const int longest = longest_short_sequence(problem);
  if (longest > 0) problem.short_sequences = {longest, call.scratch<ShortSequences::State>(1)};
  switch (bias_mode_of(problem)) {
    case BiasMode::none:
      run_mainloop<BiasMode::none>(problem, call);
      break;
    case BiasMode::relative:
      run_mainloop<BiasMode::relative>(problem, call);
      break;
    case BiasMode::dense:
      run_mainloop<BiasMode::dense>(problem, call);
      break;
  }
}

}  // namespace hyperfuse::hstu::sm90
