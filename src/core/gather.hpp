// The copy that turns any view into a contiguous array, converting its type if asked.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hyperfuse/tensor.hpp"
#include "hyperfuse/threads.hpp"

namespace hyperfuse {

// Maps a row-major element number to an offset in a view.
struct StridedIndex {
  // Axes of size 1 are dropped, so 64 axes would hold more elements than an int64 counts.
  static constexpr int kMaxAxes = 63;

  int axes = 0;
  std::int64_t sizes[kMaxAxes] = {};  // Innermost first.
  std::int64_t strides[kMaxAxes] = {};

  explicit StridedIndex(const Input& view);

  HF_HOST_DEVICE std::int64_t offset(std::int64_t element) const {
    std::int64_t result = 0;
    for (int axis = 0; axis + 1 < axes; ++axis) {
      const std::int64_t outer = element / sizes[axis];
      result += (element - outer * sizes[axis]) * strides[axis];
      element = outer;
    }
    return axes == 0 ? 0 : result + element * strides[axes - 1];
  }
};

void gather_on_cpu(const Input& source, void* target, DType target_dtype, ThreadPool& threads);
void gather_on_gpu(const Input& source, void* target, DType target_dtype, void* stream);
// Pads each innermost row with zeros, to a multiple of 16 bytes.
void gather_padded_on_gpu(const Input& source, void* target, void* stream);

}  // namespace hyperfuse
