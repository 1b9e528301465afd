// What each back end offers to the dispatch. Every call has at least one row and one head.
#pragma once

#include "hstu/problem.hpp"
#include "hstu/schedule.hpp"

namespace hyperfuse::hstu {

namespace reference {
void forward(const Attention& problem);
}  // namespace reference

namespace cuda {
inline constexpr int kQueriesPerTile = 32;
void forward(const Attention& problem, const Schedule& schedule, void* stream);
}  // namespace cuda

namespace sm90 {
inline constexpr int kQueriesPerTile = 128;
// For 16-bit types, and q, k and v whose rows are whole 16-byte units, aligned.
void forward(const Attention& problem, const Schedule& schedule, void* stream);
}  // namespace sm90

}  // namespace hyperfuse::hstu
