// From the public arguments of attention to the problem that the back ends see.
#pragma once

#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu {

// Checks the forward's inputs but not their values, and starts the call. The problem has no results
// yet. With pages, the caller knows `seq_offsets` as `q_offsets`.
AttentionParams problem_of(const AttentionArgs& args, Call& call, bool has_pages = false);

// The same with pages.
AttentionParams problem_of(const PagedAttentionArgs& args, Call& call);

// Copies only if the device cannot read the rows where they are.
HeadRows head_rows(const Input& tensor, Call& call, bool has_pages = false);

// Throws for the first bad value, if `may_check_values`.
void check_attention_values(const AttentionParams& problem, Device device, void* stream);

}  // namespace hyperfuse::hstu
