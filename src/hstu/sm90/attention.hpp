#pragma once

#include "hstu/gpu/mainloop.hpp"

namespace hyperfuse::hstu::sm90 {

// Each bias mode has its own kernels, so that no call pays for what it does not use. Each is
// instantiated in its own file, to compile in parallel.
template <BiasMode kBiasMode>
void run_mainloop(const GpuAttentionParams& problem, Call& call);

// The same for a relative bias, if `shares_relative_bias`.
void run_mainloop_in_head_groups(const GpuAttentionParams& problem, Call& call);

// The longest sequence that `attend_short` serves in this call; 0 if it serves none.
int longest_short_sequence(const AttentionParams& problem);

// Either way. It follows a scheduler, which has looked for such sequences.
void attend_short(const GpuAttentionParams& problem, Call& call);

// Either way, if `loads_bias_by_tma`.
void attend_with_dense_bias(const GpuAttentionParams& problem, Call& call);

}  // namespace hyperfuse::hstu::sm90
