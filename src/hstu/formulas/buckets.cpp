#include "hstu/formulas/buckets.hpp"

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
  if (logarithm > 89) return kInfinity;  // No float's is so large.
  while (logarithm / divisor < bucket) logarithm = above(logarithm);
  while (below(logarithm) / divisor >= bucket) logarithm = below(logarithm);
  // A true logarithm rounds up to that one from halfway to the float below. It never is exactly
  // there, but for a few gaps it is closer than a double can tell.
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

}  // namespace hyperfuse::hstu
