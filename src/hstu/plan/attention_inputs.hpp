// From the public arguments of attention to the problem that the back ends see.
#pragma once

#include "core/call.hpp"
#include "hstu/params.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

// Checks the forward's inputs but not their values, and starts the call. The problem has no results
// yet. `offsets_name` is what the caller knows `seq_offsets` as.
AttentionParams problem_of(const AttentionArgs& args, Call& call,
                           std::string_view offsets_name = "seq_offsets");

// The same with pages.
AttentionParams problem_of(const PagedAttentionArgs& args, Call& call);

// These check a vector of `count` values, which may be absent. `axes` is for the message.
Integers integers_of(std::string_view argument, const std::optional<Input>& vector, Device device,
                     std::string_view axes, std::int64_t count);
TimeVector times_of(std::string_view argument, const std::optional<Input>& vector, Device device,
                    std::string_view axes, std::int64_t count);

// Copies only if the device cannot read the rows where they are.
HeadRows head_rows(const Input& tensor, Call& call);

}  // namespace hyperfuse::hstu
