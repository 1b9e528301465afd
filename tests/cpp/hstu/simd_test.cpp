// HSTU's vectorised inner loops at their edges.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "hstu/attention/simd.hpp"
#include "hstu/common/simd.hpp"

namespace hyperfuse::simd {
namespace {

class HstuSimd : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (!runs_here(GetParam())) GTEST_SKIP() << "this CPU or build lacks it";
  }

  BucketKernels kernels = bucket_kernels(GetParam());
};

INSTANTIATE_TEST_SUITE_P(, HstuSimd,
                         testing::Values(Backend::avx2, Backend::avx512, Backend::neon));

TEST_P(HstuSimd, SiluAndItsSlopeAreAccurateEverywhere) {
  std::vector<float> scores{-3e38F, -1e30F, -1e9F, -200, -89, -88, 88, 89, 200, 1e9F, 3e38F};
  while (scores.size() < 4096) scores.push_back(static_cast<float>(scores.size()) / 100 - 20);
  std::vector<float> values = scores;
  std::vector<float> slopes(scores.size(), 1);
  const float one = 1;
  activate(GetParam(), {{values.data()}, 1, 4096, 1, &one, slopes.data()});
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const double score = scores[i];
    const double gate = 1 / (1 + std::exp(-score));
    ASSERT_NEAR(values[i], score * gate, std::fabs(score * gate) * 2e-6 + 1e-35) << score;
    ASSERT_NEAR(slopes[i], gate * (1 + score * (1 - gate)), 2e-6) << score;
  }
}

TEST_P(HstuSimd, BucketsAreTheScalarOnesOnBothSidesOfEveryEdge) {
  for (const double divisor : {1e-7, 1e-4, 0.04, 0.301, 1.0, 30.0}) {
    const hstu::Buckets buckets(hstu::kMaxLastBucket, divisor);
    std::vector<double> times{0, 1e-40, 0.5, 1e300};
    for (const float edge : buckets.edges) {
      if (std::isfinite(edge)) times.insert(times.end(), {edge, -std::nextafter(edge, 0.0F)});
    }
    times.resize(round_up(times.size(), kPadding));
    std::vector<std::int32_t> found(times.size());
    kernels.bucket_reals(buckets, 0, times.data(), found.data(), static_cast<int>(times.size()));
    for (std::size_t i = 0; i < times.size(); ++i) {
      ASSERT_EQ(found[i], buckets.of(hstu::time_between(0.0, times[i])))
          << times[i] << ", " << divisor;
    }
  }
}

}  // namespace
}  // namespace hyperfuse::simd
