// A warp's tile of a bias or a mask that has a value for each pair.
#pragma once

#include "gpu/vector.cuh"
#include "hstu/gpu/fragment.cuh"

namespace hyperfuse::hstu {

// Calls body<E>() with the device type of a bias or a mask.
template <bool kMayBeBool, class Body>
HF_DEVICE void with_entry_type(DType dtype, Body body) {
  if constexpr (kMayBeBool) {
    if (dtype == DType::boolean) return body.template operator()<std::uint8_t>();
  }
  if (dtype == DType::bfloat16) return body.template operator()<gpu::bf16>();
  if (dtype == DType::float16) return body.template operator()<gpu::fp16>();
  body.template operator()<float>();
}

// Calls body(i, entry) for every element. An entry that is not seen is not read, and comes as 0.
template <class E, bool kOwnsKeys, int kCount, class Body>
HF_DEVICE void for_entries_as(const PairValues& values, const Pairs& pairs, Seen seen, Body body) {
  const LaneCorner corner = pairs.corner;
  const std::int64_t down = 8 * (kOwnsKeys ? values.key_stride : values.query_stride);
  std::int64_t across = kOwnsKeys ? values.query_stride : values.key_stride;
  // Or each column's offset would be hoisted out of the main loop, into registers of its own.
  asm volatile("" : "+l"(across));
  const E* block =
      static_cast<const E*>(values.data) + values.offset(pairs.sequence.index, pairs.head,
                                                         kOwnsKeys ? corner.streamed : corner.own,
                                                         kOwnsKeys ? corner.own : corner.streamed);
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const E entry = seen[i] ? __ldg(block + half_of(i) * down + i % 2 * across) : E{};
    body(i, static_cast<float>(entry));
    if (i % 4 == 3) block += 8 * across;
  }
}

template <bool kMayBeBool, bool kOwnsKeys, int kCount, class Body>
HF_DEVICE void for_entries(const PairValues& values, const Pairs& pairs, Seen seen, Body body) {
  with_entry_type<kMayBeBool>(values.dtype, [&]<class E>() {
    for_entries_as<E, kOwnsKeys, kCount>(values, pairs, seen, body);
  });
}

}  // namespace hyperfuse::hstu
