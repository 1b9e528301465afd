#include "hstu/sm90/attention.hpp"

#include "hstu/backends.hpp"

namespace hyperfuse::hstu::sm90 {

void attend(GpuAttentionParams problem, Call& call) {
  if (loads_bias_by_tma(problem)) return attend_with_dense_bias(problem, call);
  const int longest = longest_short_sequence(problem);
  if (longest > 0) problem.short_sequences = {longest, call.scratch<ShortSequences::State>(1)};
  if (shares_relative_bias(problem)) return run_mainloop_in_head_groups(problem, call);
  switch (bias_mode_of(problem)) {
    case BiasMode::none:
      return run_mainloop<BiasMode::none>(problem, call);
    case BiasMode::relative:
      return run_mainloop<BiasMode::relative>(problem, call);
    case BiasMode::dense:
      return run_mainloop<BiasMode::dense>(problem, call);
  }
}

}  // namespace hyperfuse::hstu::sm90
