// From the public arguments of attention to the problem that the back ends see.
#pragma once

#include "core/call.hpp"
#include "hstu/params.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

// Checks the forward's inputs, starts the call and queues the check of their values. The problem
// has no results yet.
AttentionParams problem_of(const AttentionArgs& args, Call& call);

// Copies only if the device cannot read the rows where they are.
HeadRows head_rows(const Input& tensor, Call& call);

}  // namespace hyperfuse::hstu
