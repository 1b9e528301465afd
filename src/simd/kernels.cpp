// Compiled once for each instruction set.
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
              .multiply = multiply}};

}  // namespace hyperfuse::simd::HF_TARGET
