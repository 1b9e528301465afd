// What the params of all mHC operators share. Their arrays are contiguous, with the leading axes
// flattened. Those with a d axis hold `dtype`, and the others its coefficient type. Every call that
// reaches a back end has at least one token.
#pragma once

#include <cstdint>

#include "core/dispatch.hpp"
#include "hyperfuse/mhc.hpp"

namespace hyperfuse::mhc {

inline constexpr int kMaxStreams = 8;
inline constexpr int kMaxSinkhornIters = 100;

// M, the rows of `fn`: n for the gate, n for `post`, n n for `comb`.
HF_HOST_DEVICE constexpr int mix_count(int streams) { return (2 + streams) * streams; }

// A token's *sums* are its M dot products with `fn`, then its sum of squares, in whole float4s.
HF_HOST_DEVICE constexpr int sums_stride(int streams) { return saved_size(streams); }

// Sinkhorn's settings. `eps` is in every divisor. The softmax has it either added afterwards, or in
// its divisor too.
template <class Real>
struct Iteration {  // NOLINT(clang-analyzer-optin.performance.Padding): it is never stored.
  int iters;
  Real eps;
  bool eps_after_softmax;
};

struct ProblemShape {
  DType dtype;
  std::int64_t tokens;
  int streams;
  std::int64_t width;
};

// Calls body<N>() with N = `streams`.
template <int N = 1, class Body>
void with_streams(int streams, Body body) {
  if constexpr (N < kMaxStreams) {
    if (streams != N) return with_streams<N + 1>(streams, body);
  }
  body.template operator()<N>();
}

// The GPU's backward kernels exist for 4 streams and for 8, and pad fewer with zeros.
HF_HOST_DEVICE constexpr int padded_streams(int streams) { return streams <= 4 ? 4 : kMaxStreams; }

template <class Body>
void with_padded_streams(int streams, Body body) {
  if (padded_streams(streams) == 4) return body.template operator()<4>();
  return body.template operator()<kMaxStreams>();
}

}  // namespace hyperfuse::mhc
