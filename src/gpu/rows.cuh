// The unit in which kernels read and write rows: 8 neighbouring values of any type.
#pragma once

#include "core/pointer.hpp"
#include "gpu/vector.cuh"

namespace hyperfuse::gpu {

inline constexpr int kRun = 8;

template <class T>
using Run = Vector<T, kRun>;

// Whether rows of `width` values in all these matrices are whole, aligned runs.
template <class... Rows>
bool has_whole_runs(std::int64_t width, DType dtype, const Rows&... matrices) {
  return width % kRun == 0 && (matrices.is_aligned_to(kAlignment, size_of(dtype)) && ...);
}

// `left` counts the row's values from `address` on. Those past it read as zero.
template <bool kIsWhole, class T>
HF_DEVICE Run<T> load_run(const T* address, int left) {
  if constexpr (kIsWhole) {
    return load_if<kRun>(left > 0, address);
  } else {
    float values[kRun];
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] = i < left ? static_cast<float>(address[i]) : 0;
    return Run<T>::rounded(values);
  }
}

template <bool kIsWhole, class T>
HF_DEVICE void store_run(T* address, int left, const float (&values)[kRun]) {
  constexpr int kCount = kIsWhole ? kFullVector<T> : 1;
  HF_UNROLL
  for (int first = 0; first < kRun; first += kCount) {
    const auto& part = *reinterpret_cast<const float (*)[kCount]>(values + first);
    store_if(left > (kIsWhole ? 0 : first), address + first, Vector<T, kCount>::rounded(part));
  }
}

// Calls body<T, kIsWhole>().
template <class Body>
void with_run_type(DType dtype, bool is_whole, Body body) {
  with_device_type(dtype, [&]<class T>() {
    if (is_whole) return body.template operator()<T, true>();
    body.template operator()<T, false>();
  });
}

}  // namespace hyperfuse::gpu
