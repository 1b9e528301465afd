#include "hstu/common/buckets.hpp"

#include <algorithm>
#include <limits>
#include <numbers>

#include "core/check.hpp"

namespace hyperfuse::hstu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float below(float value) { return std::nextafter(value, 0.0F); }
float above(float value) { return std::nextafter(value, kInfinity); }

float edge_of(float bucket, float divisor) {
  float logarithm = bucket * divisor;
  if (logarithm > 89) return kInfinity;  // Above the logarithm of the largest float.
  while (logarithm / divisor < bucket) logarithm = above(logarithm);
  while (below(logarithm) / divisor >= bucket) logarithm = below(logarithm);
  // The exact logarithm rounds up to this float from the midpoint with the float below. For a few
  // gaps it is too near that midpoint for a double, hence long double.
  const long double gap = std::exp((static_cast<long double>(logarithm) + below(logarithm)) / 2);
  if (gap > std::numeric_limits<float>::max()) return kInfinity;
  const auto rounded = static_cast<float>(gap);
  return rounded > gap ? rounded : above(rounded);
}

}  // namespace

Buckets::Buckets(int last, double divisor) {
  check_positive("bucket_divisor", divisor);
  const auto rounded = static_cast<float>(divisor);
  scale = {.last = last,
           .share_per_log2 = static_cast<float>(std::numbers::ln2 / rounded / std::max(last, 1))};
  for (int bucket = 1; bucket <= last; ++bucket) {
    edges[bucket] = edge_of(static_cast<float>(bucket), rounded);
  }
}

Buckets Buckets::memoised(int last, double divisor) {
  thread_local Buckets buckets;
  thread_local double their_divisor = std::numeric_limits<double>::quiet_NaN();
  if (last != buckets.scale.last || divisor != their_divisor) {
    buckets = Buckets(last, divisor);
    their_divisor = divisor;
  }
  return buckets;
}

}  // namespace hyperfuse::hstu
