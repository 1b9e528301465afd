// Views of a layer's tensors.
#pragma once

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "core/range.hpp"

namespace hyperfuse::hstu {

template <class Void>
BasicTensor<Void> with_strides(BasicTensor<Void> view) {
  if (view.strides.empty()) view.strides = contiguous_strides(view.sizes);
  return view;
}

inline Input part_of(const Input& whole, int axis, Range64 range) {
  Input view = with_strides(whole);
  const std::int64_t offset = range.begin * view.strides[axis] * size_of(view.dtype);
  if (view.data != nullptr) view.data = static_cast<const std::byte*>(view.data) + offset;
  view.sizes[axis] = range.size();
  return view;
}

inline Input transposed(const Input& matrix) {
  return {matrix.data,
          matrix.dtype,
          {matrix.sizes[1], matrix.sizes[0]},
          matrix.device,
          {stride_of(matrix, 1), stride_of(matrix, 0)}};
}

// Some columns of a matrix as [rows, heads, size].
inline Input heads_from(const Input& matrix, std::int64_t column, std::int64_t heads,
                        std::int64_t size) {
  Input rows = part_of(matrix, 1, {column, column + heads * size});
  rows.sizes = {rows.sizes[0], heads, size};
  rows.strides = {rows.strides[0], size * rows.strides[1], rows.strides[1]};
  return rows;
}

}  // namespace hyperfuse::hstu
