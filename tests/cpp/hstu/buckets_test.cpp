// The buckets' edges, against the formula with each of its roundings spelled out.
#include "hstu/common/buckets.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numbers>

namespace hyperfuse::hstu {
namespace {

int formula(float gap, int last, double divisor) {
  const auto logarithm =
      static_cast<float>(std::log(static_cast<long double>(std::max(gap, 1.0F))));
  return static_cast<int>(
      std::min(logarithm / static_cast<float>(divisor), static_cast<float>(last)));
}

TEST(Buckets, AgreeWithTheFormulaAroundEveryEdge) {
  for (const double divisor :
       {0.301, 1.0, 0.0431, std::numbers::ln2, 1e-3, 1e-8, 2e-38, 50.0, 3e38}) {
    for (const int last : {0, 1, 128, kMaxLastBucket}) {
      const Buckets buckets(last, divisor);
      for (int bucket = 0; bucket <= last; ++bucket) {
        float gap = buckets.edges[bucket];
        for (int step = 0; step < 40; ++step) gap = std::nextafter(gap, 0.0F);
        for (int step = 0; step < 80; ++step) {
          ASSERT_EQ(buckets.of(-gap), formula(gap, last, divisor)) << gap << ", " << divisor;
          gap = std::nextafter(gap, std::numeric_limits<float>::infinity());
        }
      }
    }
  }
}

TEST(Buckets, AgreeWithTheFormulaOnEveryWholeGapToAMillion) {
  const Buckets buckets(128, 0.301);
  for (std::int64_t gap = 0; gap < 1000000; ++gap) {
    ASSERT_EQ(buckets.of(time_between(gap, std::int64_t{0})),
              formula(static_cast<float>(gap), 128, 0.301))
        << gap;
  }
}

TEST(TimeBetween, IsRoundedOnce) {
  constexpr std::int64_t kTie = (std::int64_t{1} << 60U) + (std::int64_t{1} << 36U);
  EXPECT_EQ(time_between(kTie, std::int64_t{0}), 0x1p60F);
  EXPECT_EQ(time_between(kTie, std::int64_t{-1}), 0x1.000002p60F);
  EXPECT_EQ(time_between(0x1.000001p60, 0.0), 0x1p60F);
  EXPECT_EQ(time_between(0x1.000001p60, -1.0), 0x1.000002p60F);
  EXPECT_EQ(time_between(1.0, 0x1.000003p60), -0x1.000002p60F);
}

}  // namespace
}  // namespace hyperfuse::hstu
