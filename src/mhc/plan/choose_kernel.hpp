// Which kernel each form of `pre` gets, and `head`. The other operators have general kernels only.
#pragma once

#include "core/choose_kernel.hpp"
#include "mhc/params.hpp"

namespace hyperfuse::mhc {

// `cluster_fits`: whether the GPU has room for a cluster of the sm90 kernel at this width.
KernelChoice choose_pre_kernel(const ProblemShape& shape, bool with_post, BackendLimit limit,
                               bool cluster_fits);

KernelChoice choose_pre_backward_kernel(const PreParams& pre, BackendLimit limit);

}  // namespace hyperfuse::mhc
