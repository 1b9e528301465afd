// The whole layer, called as a C++ program would: with its own allocator and GEMM.
#include "hyperfuse/hstu_layer.hpp"
#include "support/backends.hpp"

namespace hyperfuse::hstu {
namespace {

using enum DType;

constexpr std::int64_t kRows = 9;
constexpr std::int64_t kDim = 6;
constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kSize = 4;
constexpr std::int64_t kColumns = 4 * kHeads * kSize;

// For float64 on the CPU.
class PlainFramework final : public Framework {
 public:
  Allocation allocate(Device /*device*/, DType dtype, const Shape& sizes) override {
    const auto bytes =
        std::make_shared<std::vector<std::byte>>(element_count(sizes) * size_of(dtype));
    return {bytes->data(), bytes};
  }

  void linear(const Input& x, const Input& weight, const std::optional<Input>& bias,
              const Output& out) override {
    const auto at = [](const Input& tensor, std::int64_t row, std::int64_t column) {
      return static_cast<const double*>(
          tensor.data)[row * tensor.strides.front() + column * tensor.strides.back()];
    };
    auto* next = static_cast<double*>(out.data);
    for (std::int64_t row = 0; row < out.sizes[0]; ++row) {
      for (std::int64_t column = 0; column < out.sizes[1]; ++column, ++next) {
        *next = bias ? at(*bias, column, 0) : 0;
        for (std::int64_t i = 0; i < x.sizes[1]; ++i)
          *next += at(x, row, i) * at(weight, column, i);
      }
    }
  }
};

double* values_of(const auto& tensor) {
  return static_cast<double*>(const_cast<void*>(static_cast<const void*>(tensor.data)));
}

class WholeLayer : public testing::Test {
 protected:
  // Returns the sum of the update, weighted by `grad`.
  double loss() {
    layer(args, context);
    return std::inner_product(values_of(grad), values_of(grad) + kRows * kDim,
                              values_of(args.next_update), 0.0);
  }

  double slope(const Input& of, int index) {
    constexpr double kStep = 1e-6;
    double& value = values_of(of)[index];
    value += kStep;
    const double above = loss();
    value -= 2 * kStep;
    const double below = loss();
    value += kStep;
    return (above - below) / (2 * kStep);
  }

  Tensors t{nullptr};
  PlainFramework framework;
  Context context{.framework = &framework};
  Input grad = t.normal(float64, {kRows, kDim});
  LayerArgs args{.input_norm = {.x = t.normal(float64, {kRows, kDim})},
                 .attention = {.seq_offsets = t.integers({0, 5, kRows}), .max_seq_len = 5},
                 .uvqk_weight = t.normal(float64, {kColumns, kDim}),
                 .output_weight = t.normal(float64, {kDim, kHeads * kSize}),
                 .uvqk_bias = t.normal(float64, {kColumns}),
                 .heads = kHeads,
                 .qk_dim = kSize,
                 .v_dim = kSize,
                 .x_new = t.result(float64, {kRows, kDim}),
                 .next_update = t.result(float64, {kRows, kDim}),
                 .attended = t.result(float64, {kRows, kHeads, kSize})};
};

TEST_F(WholeLayer, TheBackwardGivesTheForwardsSlopes) {
  for (const bool recompute : {true, false}) {
    args.recompute = recompute;
    if (!recompute) args.uvqk = t.result(float64, {kRows, kColumns});
    layer(args, context);
    const Output grad_weight = t.like(args.uvqk_weight);
    const Output grad_bias = t.result(float64, {kColumns});
    const LayerBackwardArgs backward{
        .forward = args,
        .grad_next_update = grad,
        .attended = read(args.attended),
        .uvqk = recompute ? std::nullopt : std::optional(read(args.uvqk)),
        .grad_x = t.like(args.input_norm.x),
        .grad_uvqk_weight = grad_weight,
        .grad_uvqk_bias = grad_bias};
    layer_backward(backward, context);
    for (const int i : {1, 13, 31}) {
      EXPECT_NEAR(values_of(backward.grad_x)[i], slope(args.input_norm.x, i), 1e-5);
      EXPECT_NEAR(values_of(grad_weight)[5 * i], slope(args.uvqk_weight, 5 * i), 1e-5);
      EXPECT_NEAR(values_of(grad_bias)[i], slope(args.uvqk_bias.value_or(Input{}), i), 1e-5);
    }
  }
  t.results();  // Checks the guards.
}

TEST_F(WholeLayer, EmptyPagesChangeNothing) {
  const double expected = loss();
  args.recompute = true;
  args.attended = {};
  args.next_update = t.result(float64, {kRows, kDim});
  Input table = t.integers({1, 0});
  table.sizes = {2, 1};
  const Shape pages{2, 16, kHeads, kSize};
  paged_layer({args,
               {.k_pages = t.result(float64, pages),
                .v_pages = t.result(float64, pages),
                .page_table = table,
                .cached_lengths = t.integers({0, 0})}},
              context);
  EXPECT_NEAR(std::inner_product(values_of(grad), values_of(grad) + kRows * kDim,
                                 values_of(args.next_update), 0.0),
              expected, 1e-9);
}

TEST_F(WholeLayer, NeedsAFrameworkAndItsOutputs) {
  EXPECT_THROW(layer(args, {}), std::invalid_argument);
  args.next_update.sizes = {kRows, kDim + 1};
  EXPECT_THROW(layer(args, context), std::invalid_argument);
  args.next_update = {};
  EXPECT_THROW(layer(args, context), std::invalid_argument);
}

}  // namespace
}  // namespace hyperfuse::hstu
