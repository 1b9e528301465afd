// From a tile of q.k products to attention weights, in a consumer's accumulator registers. This is
// the only part of the main loop that knows about masks and the activation.
#pragma once

#include <type_traits>

#include "core/math.hpp"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "hstu/visibility.hpp"

namespace hyperfuse::hstu::sm90 {

template <class T>
struct ScoreModifier {
  Visibility visibility;
  float alpha;

  // `scores` is the warp's 16 queries by 2 kCount keys. Keys past the sequence's end need no mask:
  // their k and v were loaded as zeros.
  template <int kCount>
  HF_DEVICE void operator()(float (&scores)[kCount], int first_query, int first_key) const {
    if (!visibility.sees_all({first_query, first_query + 16},
                             {first_key, first_key + 2 * kCount})) {
      const int query = first_query + gpu::lane_index() / 4;
      const int key = first_key + gpu::lane_index() % 4 * 2;
      HF_UNROLL
      for (int i = 0; i < kCount; ++i) {
        // silu(0) is 0.
        if (!visibility(query + i / 2 % 2 * 8, key + i / 4 * 8 + i % 2)) scores[i] = 0;
      }
    }
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] = weight(scores[i]);
  }

  HF_DEVICE float weight(float dot) const {
    if constexpr (std::is_same_v<T, gpu::bf16>) {
      // One special function in place of two; its error is below bf16's rounding, but not fp16's.
      const float half = dot * (0.5F * alpha);
      return fmaf(half, ptx::coarse_tanh(half), half);
    } else {
      return math::silu(dot * alpha);
    }
  }
};

}  // namespace hyperfuse::hstu::sm90
