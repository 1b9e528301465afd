#include "core/dtype.hpp"

#include <gtest/gtest.h>

namespace hyperfuse {
namespace {

template <class T>
double value_of(int bits) {
  return static_cast<double>(std::bit_cast<T>(static_cast<std::uint16_t>(bits)));
}

template <class T>
int bits_of(double value) {
  return std::bit_cast<std::uint16_t>(T(value));
}

template <class T>
class Number : public testing::Test {};
using Types = testing::Types<BFloat16, Float16>;
TYPED_TEST_SUITE(Number, Types);

TYPED_TEST(Number, EveryValueSurvivesARoundTrip) {
  for (int bits = 0; bits < 0x10000; ++bits) {
    const double value = value_of<TypeParam>(bits);
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(static_cast<double>(TypeParam(value))));
    } else {
      ASSERT_EQ(bits_of<TypeParam>(value), bits);
    }
  }
}

TYPED_TEST(Number, RoundsToNearestAndTiesToEven) {
  for (int bits = 0; std::isfinite(value_of<TypeParam>(bits + 1)); ++bits) {
    const double low = value_of<TypeParam>(bits);
    const double gap = value_of<TypeParam>(bits + 1) - low;
    ASSERT_EQ(bits_of<TypeParam>(low + 0.49 * gap), bits);
    ASSERT_EQ(bits_of<TypeParam>(low + 0.5 * gap), bits + bits % 2);
    ASSERT_EQ(bits_of<TypeParam>(low + 0.51 * gap), bits + 1);
  }
}

TEST(Float16, KnownValues) {
  EXPECT_EQ(value_of<Float16>(0xC000), -2.0);
  EXPECT_EQ(value_of<Float16>(0x0001), 0x1p-24);
  EXPECT_EQ(value_of<Float16>(0x7BFF), 65504.0);
  EXPECT_EQ(bits_of<Float16>(65519.0), 0x7BFF);
  EXPECT_EQ(bits_of<Float16>(65520.0), 0x7C00);
}

}  // namespace
}  // namespace hyperfuse
