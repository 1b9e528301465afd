// Which kernel attention gets.
#pragma once

#include "core/choose_kernel.hpp"
#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu {

// The first three are each back end's general kernel, in the order of BiasMode.
enum class Kernel : std::uint8_t {
  no_bias,
  relative_bias,
  dense_bias,
  dense_tma,
  head_groups,
  long_sequences,
  tf32,
  paged
};

struct AttentionKernel : Chosen<Kernel> {
  int longest_short = 0;  // Sequences up to this length get the kernel for short ones.
};

AttentionKernel choose_attention_kernel(const AttentionParams& problem, BackendLimit limit);

}  // namespace hyperfuse::hstu
