// Between the GEMMs: turns a warp's S into P and its dP into dS. Masks, biases and the activation
// are all applied here.
#pragma once

#include "hstu/attention/gpu/dense_bias.cuh"
#include "hstu/attention/gpu/relative_bias.cuh"
#include "hstu/attention/gpu/silu.cuh"

namespace hyperfuse::hstu {

template <class T, Pass kPass, int kColumns>
struct Scores {
  static constexpr int kCount = kColumns / 2;

  float s[kCount];                            // `activate` turns S into P,
  float dp[has_ds_gemm(kPass) ? kCount : 1];  // and dP into dS, the gradient by Silu's argument.
  unsigned generic_chunks;                    // The chunks whose time term took the generic path.

  // `bias` has the interface of GenericBias.
  template <class Bias>
  HF_DEVICE void activate(const GpuAttentionParams& problem, const Fragment& fragment,
                          const Bias& bias) {
    float alpha = problem.alpha.as<float>() * Silu<T>::kUnit;
    const MaskBits mask = mask_and_add_generic_terms(problem, fragment, bias, alpha);
    bias.for_arguments(s, alpha, [&](int i, float argument) {
      const Silu<T> silu(argument, has_ds_gemm(kPass) ? dp[i] : 0);
      if constexpr (has_pv_gemm(kPass)) s[i] = silu.value;
      if constexpr (has_ds_gemm(kPass)) dp[i] = silu.ds;
    });
    if (fragment.is_generic) multiply_by_factors(problem, fragment, mask);
  }

  // What only some tiles need. Where it multiplies `s` by `alpha`, it sets `alpha` to 1.
  template <class Bias>
  HF_DEVICE MaskBits mask_and_add_generic_terms(const GpuAttentionParams& problem,
                                                const Fragment& fragment, const Bias& bias,
                                                float& alpha) {
    generic_chunks = bias.generic_chunks();
    MaskBits mask = MaskBits::all();
    if (bias.has_generic_positions() || fragment.is_masked() || generic_chunks != 0) [[unlikely]] {
      mask = MaskBits::of<kIsKvPass, kColumns>(problem, fragment);
      // With no bias and no derivative, S = 0 is enough to mask an element, and alpha can wait.
      const bool scales_now = Bias::kAddsTerms || has_ds_gemm(kPass) || fragment.is_generic;
      if (scales_now) {
        HF_UNROLL
        for (int i = 0; i < kCount; ++i) s[i] *= alpha;
        alpha = 1;
      }
      if (fragment.is_generic && problem.bias) add_bias(problem, fragment, mask);
      bias.add_generic_positions(s);
      if (generic_chunks != 0) add_time_terms(bias.times(), mask);
      apply_mask(mask, scales_now ? kMaskedScore : 0);
    }
    return mask;
  }

 private:
  static constexpr bool kIsKvPass = is_kv_pass(kPass);

  HF_DEVICE void apply_mask(MaskBits mask, float hidden) {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) s[i] = mask[i] ? s[i] : hidden;
  }

  HF_DEVICE void add_bias(const GpuAttentionParams& problem, const Fragment& fragment,
                          MaskBits mask) {
    for_entries<false, kIsKvPass, kCount>(problem.bias, fragment, mask, [&](int i, float entry) {
      s[i] = fmaf(entry, bias_factor<T>(problem), s[i]);
    });
  }

  HF_DEVICE void add_time_terms(const FragmentTimes& times, MaskBits mask) {
    generic_chunks &= mask.chunks_of_warp();
    times.add_terms(s, generic_chunks);
  }

  HF_DEVICE void multiply_by_factors(const GpuAttentionParams& problem, const Fragment& fragment,
                                     MaskBits mask) {
    const auto multiply = [&](int i, float factor) {
      if constexpr (has_pv_gemm(kPass)) s[i] *= factor;
      if constexpr (has_ds_gemm(kPass)) dp[i] *= factor;
    };
    if (problem.mask) for_entries<true, kIsKvPass, kCount>(problem.mask, fragment, mask, multiply);
    // The forward applies `scale` in its epilogue instead.
    if (kPass != Pass::out && problem.scale.is_per_row()) {
      const Scale& scale = problem.scale;
      const DenseMatrices rows{.data = scale.values + fragment.sequence.q_row_offset * scale.stride,
                               .query_stride = scale.stride};
      for_entries_as<float, kIsKvPass, kCount>(rows, fragment, mask, multiply);
    }
  }
};

}  // namespace hyperfuse::hstu
