#include "hyperfuse/hstu_layer.hpp"

#include "hyperfuse/hstu.hpp"
#include "hyperfuse/hstu_positions.hpp"
#include "support/backends.hpp"

namespace hyperfuse {
namespace {

using enum DType;

class LayerBackends : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, LayerBackends, each_backend_and_dtype());

// `sizes` from the column `first` on.
Output columns_of(const Output& matrix, std::int64_t first, const Shape& sizes) {
  Shape strides{matrix.sizes[1], 1};
  if (sizes.size() == 3) strides.insert(strides.begin() + 1, sizes[2]);
  return {static_cast<std::byte*>(matrix.data) + first * size_of(matrix.dtype), matrix.dtype, sizes,
          matrix.device, strides};
}

TEST_P(LayerBackends, LayerNorm) {
  check([](Tensors& t, DType dtype) {
    for (const Shape& sizes : {Shape{301, 50}, {3, 4096}, {1, 8}, {700, 264}}) {
      for (const DType residual : {dtype, float32}) {
        const Input weight = t.normal(float32, {sizes[1]});
        hstu::LayerNormArgs forward{.x = t.normal(residual, sizes),
                                    .update = t.normal(dtype, sizes),
                                    .weight = weight,
                                    .bias = t.normal(float32, {sizes[1]}),
                                    .y = t.result(dtype, sizes),
                                    .x_new = t.result(residual, sizes)};
        t.run(hstu::layer_norm, forward);
        forward.x = read(forward.x_new);
        forward.update.reset();
        t.run(hstu::layer_norm_backward,
              {forward, t.normal(dtype, sizes), t.normal(residual, sizes), t.like(forward.x),
               t.like(weight), t.like(weight)});
      }
    }
  });
}

TEST_P(LayerBackends, GatedNorm) {
  check([](Tensors& t, DType dtype) {
    for (const Shape& sizes : {Shape{301, 3, 7}, {2, 16, 256}, {500, 5, 24}}) {
      for (const bool group_norm : {false, true}) {
        const std::int64_t width = sizes[1] * sizes[2];
        const Input weight = t.normal(dtype, {group_norm ? sizes[1] : width});
        const hstu::GatedNormArgs forward{.x = t.normal(dtype, sizes),
                                          .u = t.normal(dtype, {sizes[0], width}),
                                          .weight = weight,
                                          .bias = t.normal(dtype, weight.sizes),
                                          .seed = t.integers({-5}),
                                          .y = t.result(dtype, {sizes[0], 3 * width}),
                                          .dropout = 0.3,
                                          .group_norm = group_norm,
                                          .concat = true};
        t.run(hstu::gated_norm, forward);
        t.run(hstu::gated_norm_backward, {forward, t.normal_like(forward.y), t.like(forward.x),
                                          t.like(forward.u), t.like(weight), t.like(weight)});
      }
    }
  });
}

TEST_P(LayerBackends, TheGatesOtherForms) {
  check([](Tensors& t, DType dtype) {
    for (const auto parts : {hstu::Concat::u, hstu::Concat::x, hstu::Concat::ua}) {
      const bool is_normed = parts == hstu::Concat::ua;
      const hstu::GatedNormArgs forward{
          .x = t.normal(dtype, {77, 3, 7}),
          .u = t.normal(dtype, {77, 21}),
          .y = t.result(dtype, {77, is_normed ? 63 : 42}),
          .concat = true,
          .concat_parts = parts,
          .gate = is_normed ? hstu::Gate::sigmoid : hstu::Gate::identity,
          .rms = true};
      t.run(hstu::gated_norm, forward);
      t.run(hstu::gated_norm_backward,
            {forward, t.normal_like(forward.y), t.like(forward.x), t.like(forward.u)});
    }
  });
}

TEST_P(LayerBackends, SwishLayerNorm) {
  check([](Tensors& t, DType dtype) {
    for (const Shape& sizes : {Shape{301, 50}, {3, 4096}, {700, 264}}) {
      const Input weight = t.normal(float32, {sizes[1]});
      const hstu::SwishLayerNormArgs forward{t.normal(dtype, sizes), weight,
                                             t.normal(float32, {sizes[1]}), t.result(dtype, sizes)};
      t.run(hstu::swish_layer_norm, forward);
      t.run(hstu::swish_layer_norm_backward,
            {forward, t.normal(dtype, sizes), t.like(forward.x), t.like(weight), t.like(weight)});
    }
  });
}

TEST_P(LayerBackends, EncodePositions) {
  check([](Tensors& t, DType dtype) {
    for (const std::int64_t width : {1, 50, 264, 4096}) {
      const Input times = t.normal(float32, {5, width});
      const hstu::EncodePositionsArgs forward{.x = t.normal(dtype, {203, width}),
                                              .seq_offsets = t.integers({2, 40, 40, 200}),
                                              .position_weights = t.normal(float32, {30, width}),
                                              .num_targets = t.integers({3, 0, 70}),
                                              .out = t.result(dtype, {203, width}),
                                              .alpha = 2,
                                              .time_weights = times,
                                              .timestamps = t.normal(float32, {203}),
                                              .contextual_seq_len = 2,
                                              .time_unit = 0.1,
                                              .seed = t.integers({9}),
                                              .dropout = 0.3};
      t.run(hstu::encode_positions, forward);
      t.run(hstu::encode_positions_backward,
            {forward, t.normal_like(forward.out), t.like(forward.x),
             t.like(forward.position_weights), t.like(times)});
    }
  });
}

TEST_P(LayerBackends, SiluAndABiasGradient) {
  check([](Tensors& t, DType dtype) {
    for (const Shape& sizes : {Shape{301, 50}, {1, 1}, {999, 72}}) {
      const hstu::SiluArgs forward{t.normal(dtype, sizes), t.result(dtype, sizes)};
      t.run(hstu::silu, forward);
      t.run(hstu::silu_backward, {forward, t.normal(dtype, sizes), t.like(forward.x)});
      t.run(hstu::bias_gradient, {forward.x, t.result(float32, {sizes[1]}), float32});
    }
  });
}

// The first row and the last three are padding, which must be zeroed in these columns alone.
TEST_P(LayerBackends, TheGradientsFillOneMatrix) {
  check([](Tensors& t, DType dtype) {
    for (const auto [qk_size, v_size] : {std::array{16, 8}, {16, 3}, {5, 8}}) {
      const Shape of_qk{324, 2, qk_size};
      const Shape of_v{324, 2, v_size};
      const Output all = t.result(dtype, {324, 4 * (qk_size + v_size)});
      const hstu::GatedNormArgs gate{.x = t.normal(dtype, of_v),
                                     .u = t.normal(dtype, {324, 2 * v_size})};
      t.run(hstu::gated_norm_backward, {gate, t.normal(dtype, gate.u.sizes), t.like(gate.x),
                                        columns_of(all, 0, gate.u.sizes)});
      const hstu::AttentionArgs forward{
          .q = t.normal(dtype, of_qk),
          .k = t.normal(dtype, of_qk),
          .v = t.normal(dtype, of_v),
          .seq_offsets = t.integers({1, 281, 321}),
          .max_seq_len = 30,
          .alpha = 0.25,
          .seq_lengths = v_size == 3 ? std::optional(t.integers({270, 33})) : std::nullopt};
      t.run(hstu::attention_backward,
            {forward, t.normal(dtype, of_v), columns_of(all, 4 * v_size, of_qk),
             columns_of(all, 4 * v_size + 2 * qk_size, of_qk), columns_of(all, 2 * v_size, of_v)});
    }
  });
}

TEST(LayerOperators, RefuseOverlappingRowsAndDropoutWithoutASeed) {
  std::array<float, 8> values{};
  const Input x{values.data(), float32, {2, 4}};
  const Output overlapping{values.data(), float32, {2, 4}, {}, {3, 1}};
  const hstu::SiluArgs silu{x};
  EXPECT_THROW(hstu::silu_backward({silu, x, overlapping}, {}), std::invalid_argument);
  const hstu::GatedNormArgs gate{.x = {values.data(), float32, {2, 1, 4}}, .u = x, .dropout = 0.5};
  EXPECT_THROW(hstu::workspace_bytes(gate), std::invalid_argument);
}

}  // namespace
}  // namespace hyperfuse
