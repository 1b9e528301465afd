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

TEST_P(JaggedBackends, ConcatAndSplit) {
  check([](Tensors& t, DType dtype) {
    const std::array<jagged::PartOffsets, jagged::kMaxParts> offsets{
        {{.length = 2}, {t.integers({2, 40, 40, 300})}, {t.integers({0, 0, 5, 6})}}};
    for (const std::int64_t width : {1, 7, 64, 1100}) {
      const jagged::ConcatArgs args{
          3,
          {t.normal(dtype, {6, width}), t.normal(dtype, {303, width}), t.normal(dtype, {6, width})},
          offsets,
          t.result(dtype, {315, width}),
          t.result(DType::int64, {4})};
      t.run(jagged::concat, args);
      t.run(jagged::split, {3,
                            read(args.values),
                            offsets,
                            {6, 303, 6},
                            {t.like(args.parts[0]), t.like(args.parts[1]), t.like(args.parts[2])}});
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
