// What each back end offers to the dispatch. Each function queues its work on the call, and has at
// least one row and one head.
#pragma once

#include "core/call.hpp"
#include "hstu/problem.hpp"

namespace hyperfuse::hstu {

namespace reference {
void run(const Attention& problem, Call& call);
}  // namespace reference

namespace cuda {
void run(const Attention& problem, Call& call);
}  // namespace cuda

namespace sm90 {
// For 16-bit types, and q, k and v whose rows are whole 16-byte units, aligned.
void run(const Attention& problem, Call& call);
}  // namespace sm90

}  // namespace hyperfuse::hstu
