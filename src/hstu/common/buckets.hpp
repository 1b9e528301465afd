// The one definition of a time bucket, for every operator and back end:
//
//   bucket(gap) = min(trunc(log(max(gap, 1)) / divisor), K)
//
// with the gap, its logarithm, the divisor and the quotient each rounded to fp32. That never falls
// as the gap grows, so the *edges* at which it rises say it all, and no device's logarithm can move
// a gap across one. An approximate logarithm only finds the nearest edge.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/portable.hpp"

namespace hyperfuse::hstu {

inline constexpr int kMaxLastBucket = 1024;

// a - b, computed exactly and then rounded. The gap is its absolute value, and at most 2^63.
// Without kIsSigned only the gap is right, which takes an instruction less.
template <bool kIsSigned = true>
HF_HOST_DEVICE float time_between(std::int64_t a, std::int64_t b) {
  const std::uint64_t wrapped = static_cast<std::uint64_t>(a) - static_cast<std::uint64_t>(b);
  const auto rounded = static_cast<float>(static_cast<std::int64_t>(wrapped));
  const auto high = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits >> 32U); };
  const std::uint32_t overflow = (high(a) ^ high(b)) & (high(a) ^ high(wrapped));
  if (static_cast<std::int32_t>(overflow) >= 0) return rounded;
  return kIsSigned ? std::copysign(0x1p63F, -rounded) : 0x1p63F;
}

HF_HOST_DEVICE float time_between(double a, double b) {
  double difference = a - b;
  const double part_of_b = a - difference;
  const double lost = (a - (difference + part_of_b)) + (part_of_b - b);
  // Round to odd first, so that rounding again to float cannot go the wrong way at a tie.
  std::uint64_t bits = 0;
  std::memcpy(&bits, &difference, sizeof(bits));
  if (std::fabs(lost) > 0 && bits % 2 == 0) bits += (lost > 0) == (difference > 0) ? 1 : -1;
  std::memcpy(&difference, &bits, sizeof(bits));
  return static_cast<float>(difference);
}

struct BucketScale {
  int last;              // K
  float share_per_log2;  // Converts log2(gap) to a fraction of K.

  // The gap is in this edge's bucket or the one before. Anything, even NaN, gives 0 to K.
  HF_HOST_DEVICE int nearest_edge(float log2_gap) const {
    const float share = log2_gap * share_per_log2;
#ifdef __CUDA_ARCH__
    // Adding 2^23 rounds to an integer, without the slow unit that converts.
    return __float_as_int(fmaf(__saturatef(share), static_cast<float>(last), 0x1p23F)) & 0xFFFF;
#else
    return static_cast<int>(std::lrint(std::fmin(std::fmax(share, 0.0F), 1.0F) * last));
#endif
  }

  // `edges` is Buckets::edges, or a copy of it in any memory.
  HF_HOST_DEVICE int bucket(const float* edges, float gap, float log2_gap) const {
    const int edge = nearest_edge(log2_gap);
    return gap < edges[edge] ? edge - 1 : edge;
  }
};

struct Buckets {
  BucketScale scale = {};
  float edges[kMaxLastBucket + 1] = {};  // The least gap that reaches each bucket; 0 for the first.

  Buckets() = default;
  // Throws for a divisor that is not positive.
  Buckets(int last, double divisor);
  // The same, from this thread's last call if that had these settings. Finding the edges takes
  // longer than a launch.
  static Buckets memoised(int last, double divisor);

  int of(float time_between) const {
    const float gap = std::fabs(time_between);
    return scale.bucket(edges, gap, std::log2(gap));
  }
};

}  // namespace hyperfuse::hstu
