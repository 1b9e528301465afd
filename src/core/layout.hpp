// Questions about a tensor's sizes and strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>

#include "core/portable.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

inline std::int64_t element_count(const Shape& sizes) {
  return std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies{});
}

inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % kAlignment == 0;
}

template <class Void>
std::int64_t stride_of(const BasicTensor<Void>& tensor, std::size_t axis) {
  if (!tensor.strides.empty()) return tensor.strides[axis];
  std::int64_t stride = 1;
  while (++axis < tensor.sizes.size()) stride *= tensor.sizes[axis];
  return stride;
}

inline Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  for (std::size_t axis = sizes.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(sizes[axis], 1);
  }
  return strides;
}

inline Input readable(Output view) {
  return {view.data, view.dtype, std::move(view.sizes), view.device, std::move(view.strides)};
}

// For a view of memory that the operator may write to.
inline Output writable(Input view) {
  return {const_cast<void*>(view.data), view.dtype, std::move(view.sizes), view.device,
          std::move(view.strides)};
}

// The elements at one index of the first axis.
inline std::int64_t row_size(const Shape& sizes) {
  return std::reduce(sizes.begin() + 1, sizes.end(), std::int64_t{1}, std::multiplies{});
}

// Whether the axes from `first_axis` on are contiguous.
template <class Void>
bool is_contiguous(const BasicTensor<Void>& tensor, std::size_t first_axis = 0) {
  std::int64_t expected = 1;
  for (std::size_t axis = tensor.strides.size(); axis-- > first_axis;) {
    if (tensor.sizes[axis] != 1 && tensor.strides[axis] != expected) {
      return element_count(tensor.sizes) == 0;
    }
    expected *= tensor.sizes[axis];
  }
  return true;
}

// The stride of an axis of size 1 is arbitrary.
template <class Void>
std::int64_t row_stride(const BasicTensor<Void>& tensor) {
  return tensor.sizes[0] > 1 ? stride_of(tensor, 0) : row_size(tensor.sizes);
}

// `sizes` with its last `dropped` axes replaced by `tail`.
inline Shape with_tail(const Shape& sizes, int dropped, std::initializer_list<std::int64_t> tail) {
  Shape result;
  result.reserve(sizes.size() + tail.size());
  result.assign(sizes.begin(), sizes.end() - dropped);
  result.insert(result.end(), tail);
  return result;
}

}  // namespace hyperfuse
