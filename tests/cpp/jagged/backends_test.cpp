#include "support/backends.hpp"

#include "hyperfuse/jagged.hpp"

namespace hyperfuse {
namespace {

class JaggedBackends : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, JaggedBackends, each_backend_and_dtype());

TEST_P(JaggedBackends, PadAndPack) {
  check([](Tensors& t, DType dtype) {
    const Input offsets = t.integers({2, 40, 40, 47, 300});
    for (const std::int64_t width : {1, 7, 64, 1100}) {
      const Output padded = t.result(dtype, {4, 50, width});
      t.run(jagged::to_padded,
            {t.normal(dtype, {303, width}), offsets, padded, 50, t.normal(dtype, {width})});
      t.run(jagged::from_padded, {read(padded), offsets, t.result(dtype, {303, width}), 303});
    }
  });
}

TEST(LengthsToOffsets, ThrowsBeforeItWrites) {
  std::array<std::int32_t, 3> lengths{2, 0, 3};
  std::array<std::int32_t, 4> offsets{};
  const jagged::LengthsToOffsetsArgs args{{lengths.data(), DType::int32, {3}},
                                          {offsets.data(), DType::int32, {4}}};
  jagged::lengths_to_offsets(args, {});
  lengths = {1, 1, -1};
  EXPECT_THROW(jagged::lengths_to_offsets(args, {}), std::invalid_argument);
  EXPECT_EQ(offsets, (std::array{0, 2, 2, 5}));
}

}  // namespace
}  // namespace hyperfuse
