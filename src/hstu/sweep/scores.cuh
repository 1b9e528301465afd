// From a warp's tile of products to what multiplies the streamed rows. This is the only part of a
// sweep that knows about masks, biases and the activation.
#pragma once

#include <type_traits>

#include "core/math.hpp"
#include "gpu/vector.cuh"
#include "hstu/sweep/lane.cuh"

namespace hyperfuse::hstu {

template <class T>
struct Silu {
  // bf16 takes one special function in place of two. Its error is below bf16's rounding, but not
  // below fp16's.
  static constexpr bool kByTanh = std::is_same_v<T, gpu::bf16>;
  // The argument is x = kUnit s, and the slope is by x.
  static constexpr float kUnit = kByTanh ? 0.5F : 1.0F;

  float value;
  float upstream_times_slope;

  HF_DEVICE Silu(float x, float upstream) {
    if constexpr (kByTanh) {
      const float tanh = ptx::coarse_tanh(x);
      value = fmaf(x, tanh, x);
      upstream_times_slope = fmaf(fmaf(-value, tanh, value) + tanh, upstream, upstream);
    } else {
      const float gate = math::sigmoid(x);
      value = x * gate;
      upstream_times_slope = (fmaf(-value, gate, value) + gate) * upstream;
    }
  }
};

// A backward's factors. With a scale for each row, that multiplies the pairs and counts as 1 here.
template <class T>
struct GradientFactors {
  float scale;
  float early = 1;  // For the scores' gradients, before they are rounded.
  float late;       // For the sum of their products.

  HF_DEVICE explicit GradientFactors(const Attention& problem)
      : scale(problem.scale.is_per_row() ? 1 : problem.scale.at<float>(0)),
        late(scale * problem.alpha.as<float>() * Silu<T>::kUnit) {
    if constexpr (std::is_same_v<T, gpu::fp16>) {
      // All of the factor before rounding would underflow, and none of it would overflow under loss
      // scaling. This leaves each term about the size of a sum of 4096 of them.
      const float whole = late;
      late = fmaxf(fabsf(whole), 1.0F / 64);
      early = whole * math::reciprocal(late);
    }
  }
};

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

// Whether the pairs have values of their own.
inline bool is_dense(const Attention& problem) {
  return problem.bias || problem.mask || (!problem.out && problem.scale.is_per_row());
}

// Where a lane's pairs are.
struct Pairs {
  const Sequence& sequence;
  int head;
  LaneCorner corner;
  bool dense;
  Edge edge;
};

template <class T, Pass kPass, int kColumns>
struct Scores {
  static constexpr int kCount = kColumns / 2;

  float scores[kCount];                              // Become the weights.
  float upstream[has_gradient(kPass) ? kCount : 1];  // Become the scores' gradients.
  Seen seen;

  // `early` is GradientFactors'.
  HF_DEVICE void activate(const Attention& problem, const Pairs& pairs, float early) {
    const float alpha = problem.alpha.as<float>() * Silu<T>::kUnit;
    if (pairs.dense || pairs.edge != Edge::none) [[unlikely]] {
      if (pairs.dense || pairs.edge == Edge::any) [[unlikely]] {
        seen = Seen::at<owns_keys(kPass)>(problem.masks, pairs.sequence, pairs.corner);
      } else {
        seen = Seen::at_diagonal<owns_keys(kPass)>(pairs.corner);
      }
      hide_unseen();
    }
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] *= alpha;
    if (pairs.dense && problem.bias) {
      for_seen<false>(problem.bias, pairs, [&](int i, float bias) {
        scores[i] = fmaf(bias, Silu<T>::kUnit, scores[i]);
      });
    }
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Silu<T> silu(scores[i], has_gradient(kPass) ? upstream[i] : 0);
      if constexpr (has_weighted(kPass)) scores[i] = silu.value;
      if constexpr (has_gradient(kPass)) {
        upstream[i] = silu.upstream_times_slope;
        if constexpr (std::is_same_v<T, gpu::fp16>) upstream[i] *= early;
      }
    }
    if (pairs.dense) multiply_by_factors(problem, pairs);
  }

 private:
  // silu(0) is 0.
  HF_DEVICE void hide_unseen() {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (!seen[i]) scores[i] = 0;
      if (has_gradient(kPass) && !seen[i]) upstream[i] = 0;
    }
  }

  HF_DEVICE void multiply_by_factors(const Attention& problem, const Pairs& pairs) {
    const auto multiply = [&](int i, float factor) {
      if constexpr (has_weighted(kPass)) scores[i] *= factor;
      if constexpr (has_gradient(kPass)) upstream[i] *= factor;
    };
    if (problem.mask) for_seen<true>(problem.mask, pairs, multiply);
    // The forward scales its sums instead.
    if (kPass != Pass::out && problem.scale.is_per_row()) {
      const Scale& scale = problem.scale;
      const PairValues rows{.data = scale.values + pairs.sequence.query_shift * scale.stride,
                            .query_stride = scale.stride};
      for_seen_as<float>(rows, pairs, multiply);
    }
  }

  // Calls body(i, entry) for every element. An entry that is not seen is not read, and comes as 0.
  template <bool kMayBeBool, class Body>
  HF_DEVICE void for_seen(const PairValues& values, const Pairs& pairs, Body body) const {
    with_entry_type<kMayBeBool>(values.dtype,
                                [&]<class E>() { for_seen_as<E>(values, pairs, body); });
  }

  template <class E, class Body>
  HF_DEVICE void for_seen_as(const PairValues& values, const Pairs& pairs, Body body) const {
    constexpr bool kKeys = owns_keys(kPass);
    const LaneCorner corner = pairs.corner;
    const std::int64_t down = 8 * (kKeys ? values.key_stride : values.query_stride);
    std::int64_t across = kKeys ? values.query_stride : values.key_stride;
    // Or each column's offset would be hoisted out of the main loop, into registers of its own.
    asm volatile("" : "+l"(across));
    const E* block =
        static_cast<const E*>(values.data) + values.offset(pairs.sequence.index, pairs.head,
                                                           kKeys ? corner.streamed : corner.own,
                                                           kKeys ? corner.own : corner.streamed);
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const E entry = seen[i] ? __ldg(block + half_of(i) * down + i % 2 * across) : E{};
      body(i, static_cast<float>(entry));
      if (i % 4 == 3) block += 8 * across;
    }
  }
};

}  // namespace hyperfuse::hstu
