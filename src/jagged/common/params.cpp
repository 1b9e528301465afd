#include "jagged/common/params.hpp"

#include "core/check.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"

namespace hyperfuse::jagged {

Input source_rows(std::string_view argument, Input source, int axes, CopyRows& params, Call& call) {
  const Check check(argument, source, call.device());
  check.shape_if(std::ssize(source.sizes) >= axes,
                 axes == 1 ? "[total, ...]" : "[B, max_len, ...]");
  const int size = size_of(source.dtype);
  const std::int64_t width = element_count({source.sizes.begin() + axes, source.sizes.end()});
  check.shape_if(width <= kMaxCount / size, "with rows of at most 2^30 bytes");
  if (!is_contiguous(source, axes) || stride_of(source, 0) < 0 || stride_of(source, axes - 1) < 0) {
    source.data = call.contiguous(source, source.dtype).address;
    source.strides.clear();
  }
  params.row_bytes = width * size;
  params.places |= reinterpret_cast<std::uintptr_t>(source.data) | stride_of(source, 0) * size |
                   stride_of(source, axes - 1) * size;
  return source;
}

}  // namespace hyperfuse::jagged
