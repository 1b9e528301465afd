// Checks that several mHC operators share.
#pragma once

#include "core/check.hpp"
#include "core/layout.hpp"
#include "mhc/problem.hpp"

namespace hyperfuse::mhc {

// Checks `x` and reads the call's sizes from it.
inline Extent check_streams(const Input& x) {
  const Shape& sizes = x.sizes;
  const Check check("x", x, x.device);
  check.floating().shape_if(sizes.size() >= 2, "[..., n, d]");
  const std::int64_t streams = sizes.end()[-2];
  const std::int64_t width = sizes.back();
  check.shape_if(streams >= 1 && streams <= kMaxStreams && width >= 1,
                 "[..., n, d] with n from 1 to 8 and d at least 1");
  return {.dtype = x.dtype,
          .tokens = element_count(sizes) / (streams * width),
          .streams = static_cast<int>(streams),
          .width = width};
}

}  // namespace hyperfuse::mhc
