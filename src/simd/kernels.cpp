// Compiled once for each instruction set.
#include "hstu/simd/activation.hpp"
#include "hstu/simd/buckets.hpp"
#include "mhc/simd/sinkhorn.hpp"
#include "simd/gemm.hpp"
#include "simd/rows.hpp"

namespace hyperfuse::simd::HF_TARGET {

constinit const Kernels kKernels{
    .widen = widen,
    .narrow = narrow,
    .combine = combine,
    .add = add,
    .dot = dot,
    .dots = dots,
    .dot_rows = kDotLeftRows,
    .exact = {.block_rows = 8 * kProductRows,
              .granule = kLanes,
              .begin = [] {},
              .end = [] {},
              .prepare = [](Tile /*right*/, int /*rows*/, int /*columns*/) {},
              .multiply = multiply},
    .activate = activate,
    .sinkhorn = sinkhorn,
    .bucket_integers = find_buckets<std::int64_t>,
    .bucket_reals = find_buckets<double>,
    .look_up = look_up,
    .add_by_bucket = add_by_bucket};

}  // namespace hyperfuse::simd::HF_TARGET
