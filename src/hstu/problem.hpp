// A checked attention call as the back ends see it.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hstu/visibility.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMaxHeadSize = 256;
// Of rows times heads, and of sequences times heads: kernels number their work in 32 bits.
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 30U;

// A strided vector of int32 or int64.
struct Integers {
  const void* data;
  std::int64_t stride;
  bool is_int64;

  HF_HOST_DEVICE std::int64_t operator[](std::int64_t i) const {
    return is_int64 ? static_cast<const std::int64_t*>(data)[i * stride]
                    : static_cast<const std::int32_t*>(data)[i * stride];
  }
};

// [rows, heads, width], contiguous along the last axis. Strides are in elements.
struct HeadRows {
  const void* data;
  std::int64_t row_stride, head_stride;

  template <class T>
  HF_HOST_DEVICE const T* at(std::int64_t row, int head) const {
    return static_cast<const T*>(data) + row * row_stride + head * head_stride;
  }
};

struct Attention {
  DType dtype;
  int rows, heads, qk_size, v_size, sequences;
  HeadRows q, k, v;
  Integers seq_offsets;  // [sequences + 1]; on the GPU its values are unchecked.
  void* out;             // [rows, heads, v_size], contiguous
  double alpha, scale;
  Visibility visibility;

  template <class T>
  HF_HOST_DEVICE T* out_at(std::int64_t row, int head) const {
    return static_cast<T*>(out) + (row * heads + head) * v_size;
  }
};

// Calls body<kSize>() with the least of the four head sizes that holds both of the call's.
template <int kSize = 32, class Body>
void with_padded_size(const Attention& problem, Body body) {
  if constexpr (kSize < kMaxHeadSize) {
    if (problem.qk_size > kSize || problem.v_size > kSize) {
      return with_padded_size<2 * kSize>(problem, body);
    }
  }
  return body.template operator()<kSize>();
}

}  // namespace hyperfuse::hstu
