// From a warp's tile of products to what multiplies the streamed rows. This is the only part of a
// sweep that knows about masks, biases and the activation.
#pragma once

#include "hstu/gpu/dense_bias.cuh"
#include "hstu/gpu/relative_bias.cuh"
#include "hstu/gpu/silu.cuh"

namespace hyperfuse::hstu {

template <class T, Pass kPass, int kColumns>
struct Scores {
  static constexpr int kCount = kColumns / 2;

  float scores[kCount];                              // Become the weights.
  float upstream[has_gradient(kPass) ? kCount : 1];  // Become the gradients by Silu's argument.
  unsigned slow_chunks;                              // Those whose time term went the slow way.

  // `terms` is SlowTerms, or sm90::NotedTerms.
  template <class Terms>
  HF_DEVICE void activate(const Attention& problem, const Pairs& pairs, const Terms& terms) {
    float alpha = problem.alpha.as<float>() * Silu<T>::kUnit;
    slow_chunks = terms.slow_chunks();
    Seen seen = Seen::all();
    if (pairs.is_slow || pairs.edge != Edge::none || slow_chunks != 0) [[unlikely]] {
      seen = Seen::of<kOwnsKeys>(problem.masks, pairs);
      // With nothing to add and no slope to find, a product of 0 hides a pair as well.
      const bool scales_now = Terms::kHasNotes || has_gradient(kPass) || pairs.is_slow;
      if (scales_now) {
        HF_UNROLL
        for (int i = 0; i < kCount; ++i) scores[i] *= alpha;
        alpha = 1;
      }
      if (pairs.is_slow && problem.bias) add_bias(problem, pairs, seen);
      terms.add_slow_positions(scores);
      if (slow_chunks != 0) add_time_terms(terms.times(), seen);
      hide_unseen(seen, scales_now ? kHidden : 0);
    }
    terms.for_arguments(scores, alpha, [&](int i, float argument) {
      const Silu<T> silu(argument, has_gradient(kPass) ? upstream[i] : 0);
      if constexpr (has_weighted(kPass)) scores[i] = silu.value;
      if constexpr (has_gradient(kPass)) upstream[i] = silu.upstream_times_slope;
    });
    if (pairs.is_slow) multiply_by_factors(problem, pairs, seen);
  }

 private:
  static constexpr bool kOwnsKeys = owns_keys(kPass);

  HF_DEVICE void hide_unseen(Seen seen, float hidden) {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] = seen[i] ? scores[i] : hidden;
  }

  HF_DEVICE void add_bias(const Attention& problem, const Pairs& pairs, Seen seen) {
    for_entries<false, kOwnsKeys, kCount>(problem.bias, pairs, seen, [&](int i, float bias) {
      scores[i] = fmaf(bias, Silu<T>::kUnit, scores[i]);
    });
  }

  HF_DEVICE void add_time_terms(const LaneTimes& times, Seen seen) {
    slow_chunks &= seen.chunks_of_warp();
    times.for_chunks<kCount>(
        slow_chunks, [&]<int kElements>(unsigned chunk, const int (&buckets)[kElements]) {
          float weights[kElements];
          HF_UNROLL
          for (int n = 0; n < kElements; ++n) weights[n] = times.weights[buckets[n]];
          for_elements_of<kCount>(chunk, [&](int i, int n) { scores[i] += weights[n]; });
        });
  }

  HF_DEVICE void multiply_by_factors(const Attention& problem, const Pairs& pairs, Seen seen) {
    const auto multiply = [&](int i, float factor) {
      if constexpr (has_weighted(kPass)) scores[i] *= factor;
      if constexpr (has_gradient(kPass)) upstream[i] *= factor;
    };
    if (problem.mask) for_entries<true, kOwnsKeys, kCount>(problem.mask, pairs, seen, multiply);
    // The forward scales its sums instead.
    if (kPass != Pass::out && problem.scale.is_per_row()) {
      const Scale& scale = problem.scale;
      const PairValues rows{.data = scale.values + pairs.sequence.query_shift * scale.stride,
                            .query_stride = scale.stride};
      for_entries_as<float, kOwnsKeys, kCount>(rows, pairs, seen, multiply);
    }
  }
};

}  // namespace hyperfuse::hstu
