// Which kernel attention gets. The time bias's operators have general kernels only.
#pragma once

#include "core/choose_kernel.hpp"
#include "hstu/params.hpp"

namespace hyperfuse::hstu {

KernelChoice choose_attention_kernel(const AttentionParams& problem, BackendLimit limit);

}  // namespace hyperfuse::hstu
