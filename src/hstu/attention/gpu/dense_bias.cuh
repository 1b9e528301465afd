// Reads a dense bias or mask in the layout of an accumulator fragment.
#pragma once

#include "hstu/attention/gpu/fragment.cuh"

namespace hyperfuse::hstu {

// Calls body(i, entry) for every element. Masked entries are not read, and come as 0.
template <class E, bool kIsKvPass, int kCount, class Body>
HF_DEVICE void for_entries_as(const DenseMatrices& values, const Fragment& fragment, MaskBits mask,
                              Body body) {
  const FragmentCoord coord = fragment.coord;
  const std::int64_t down = 8 * (kIsKvPass ? values.key_stride : values.query_stride);
  std::int64_t across = kIsKvPass ? values.query_stride : values.key_stride;
  // Stops the compiler from hoisting each column's offset out of the mainloop, which costs
  // registers.
  asm volatile("" : "+l"(across));
  const E* block = static_cast<const E*>(values.data) +
                   values.offset(fragment.sequence.index, fragment.head,
                                 kIsKvPass ? coord.n : coord.m, kIsKvPass ? coord.m : coord.n);
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const E entry = mask[i] ? __ldg(block + half_of(i) * down + i % 2 * across) : E{};
    body(i, static_cast<float>(entry));
    if (i % 4 == 3) block += 8 * across;
  }
}

template <bool kMayBeBool, bool kIsKvPass, int kCount, class Body>
HF_DEVICE void for_entries(const DenseMatrices& values, const Fragment& fragment, MaskBits mask,
                           Body body) {
  gpu::with_entry_type<kMayBeBool>(values.dtype, [&]<class E>() {
    for_entries_as<E, kIsKvPass, kCount>(values, fragment, mask, body);
  });
}

}  // namespace hyperfuse::hstu
