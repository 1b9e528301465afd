#include "hstu/simd/activation.hpp"
#include "hstu/simd/buckets.hpp"

namespace hyperfuse::simd::HF_TARGET {

constinit const HstuKernels kHstuKernels{.activate = activate,
                                         .bucket_integers = find_buckets<std::int64_t>,
                                         .bucket_reals = find_buckets<double>,
                                         .look_up = look_up,
                                         .add_by_bucket = add_by_bucket};

}  // namespace hyperfuse::simd::HF_TARGET
