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
    if (!runs_here(GetParam())) GTEST_SKIP() << "this CPU or build lacks it";
    kernels = HF_SIMD_TABLE(GetParam(), kKernels);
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

INSTANTIATE_TEST_SUITE_P(, Simd, testing::Values(Backend::avx2, Backend::avx512, Backend::neon));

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

}  // namespace
}  // namespace hyperfuse::simd
