#pragma once

#include "mhc/problem.hpp"

namespace hyperfuse::mhc::cuda {

// Writes each group's part of each token's sums: `parts` is [tokens, groups, sums_stride(n)].
void project(const Step<>& step, float* parts, void* stream);

}  // namespace hyperfuse::mhc::cuda
