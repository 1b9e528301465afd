// The vectorised kernels' arithmetic at its edges.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/dtype.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::simd {
namespace {

class Simd : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (GetParam() > best_backend()) GTEST_SKIP() << "this CPU or build lacks it";
    if constexpr (kBuilt) kernels = GetParam() == Backend::avx2 ? avx2::kKernels : avx512::kKernels;
  }

  template <class T>
  void expect_conversions_as_scalar(DType dtype) const {
    constexpr int kCount = 1 << 16;
    std::vector<T> all(kCount);
    for (int i = 0; i < kCount; ++i) all[i] = std::bit_cast<T>(static_cast<std::uint16_t>(i));
    std::vector<float> wide(kCount);
    kernels.widen({all.data(), dtype, 1, kCount, 0}, {wide.data()});
    for (int i = 0; i < kCount; ++i)
      ASSERT_TRUE(is_same(wide[i], static_cast<double>(all[i]))) << i;

    // Ties of either type, their neighbours, and NaN with every payload.
    for (const unsigned low : {0U, 0x1000U, 0x3000U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU}) {
      for (unsigned i = 0; i < kCount; ++i) wide[i] = std::bit_cast<float>(i << 16U | low);
      kernels.narrow({wide.data()}, 1, kCount, 1, all.data(), dtype, 0);
      for (int i = 0; i < kCount; ++i) {
        ASSERT_TRUE(is_same(static_cast<double>(all[i]), static_cast<double>(T(wide[i]))))
            << wide[i];
      }
    }
  }

  static bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

  Kernels kernels{};
};

INSTANTIATE_TEST_SUITE_P(, Simd, testing::Values(Backend::avx2, Backend::avx512));

TEST_P(Simd, ConvertsAsTheScalarTypesDo) {
  expect_conversions_as_scalar<BFloat16>(DType::bfloat16);
  expect_conversions_as_scalar<Float16>(DType::float16);
}

TEST_P(Simd, ANanWeightWithAnyPayloadGivesNan) {
  const std::vector<BFloat16> ones(70, BFloat16(1));
  std::vector<BFloat16> results(ones.size());
  const auto* from = reinterpret_cast<const std::byte*>(ones.data());
  auto* to = reinterpret_cast<std::byte*>(results.data());
  for (const unsigned bits : {0x7FFFFFFFU, 0xFFFFFFFFU, 0x7F800001U}) {
    const auto weight = std::bit_cast<float>(bits);
    kernels.combine(
        {{from, from, 0, 1, DType::bfloat16}, {to, to, 0, 1, DType::bfloat16}, 70, &weight});
    for (const BFloat16 result : results) ASSERT_TRUE(std::isnan(static_cast<double>(result)));
  }
}

TEST_P(Simd, SiluAndItsSlopeAreAccurateEverywhere) {
  std::vector<float> scores{-3e38F, -1e30F, -1e9F, -200, -89, -88, 88, 89, 200, 1e9F, 3e38F};
  while (scores.size() < 4096) scores.push_back(static_cast<float>(scores.size()) / 100 - 20);
  std::vector<float> values = scores;
  std::vector<float> slopes(scores.size(), 1);
  const float one = 1;
  kernels.activate({{values.data()}, 1, 4096, 1, &one, slopes.data()});
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const double score = scores[i];
    const double gate = 1 / (1 + std::exp(-score));
    ASSERT_NEAR(values[i], score * gate, std::fabs(score * gate) * 2e-6 + 1e-35) << score;
    ASSERT_NEAR(slopes[i], gate * (1 + score * (1 - gate)), 2e-6) << score;
  }
}

TEST_P(Simd, BucketsAreTheScalarOnesOnBothSidesOfEveryEdge) {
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
