// Checks and dispatch of the norms, SiLU and `bias_gradient`.
#include <array>

#include "core/dtype.hpp"
#include "core/outputs.hpp"
#include "hstu/common/dropout.hpp"
#include "hstu/norm/arguments.hpp"
#include "hstu/norm/params.hpp"

namespace hyperfuse::hstu {
namespace {

constexpr std::string_view kRowAxes = "[total, dim]";
constexpr int kMaxHeads = 1 << 16;

// An operator's first input decides its device.
void begin_with_matrix(std::string_view argument, const Input& matrix, Call& call) {
  Check(argument, matrix, matrix.device).floating().shape_if(matrix.sizes.size() == 2, kRowAxes);
  call.run_on(matrix.device);
}

InputRows rows_like(std::string_view argument, const Input& given, DType dtype,
                    std::string_view axes, const Shape& sizes, Call& call) {
  Check(argument, given, call.device()).dtype({dtype}).shape(axes, sizes);
  return call.rows(given);
}

// A float32 residual may feed 16-bit matrix products, as under autocast.
void check_beside_residual(std::string_view argument, DType dtype, DType residual) {
  using enum DType;
  if (residual == float32) return check_dtype(argument, dtype, {bfloat16, float16, float32});
  check_dtype(argument, dtype, {residual});
}

template <class Args>
void add_weights(Norm& norm, const Args& args, std::string_view axes, Call& call) {
  norm.eps = check_epsilon("eps", args.eps);
  const auto weights = [&](std::string_view argument, const std::optional<Input>& given) {
    if (!given) return InputPtr{};
    norm.weight_dtype = args.weight ? args.weight->dtype : given->dtype;
    Check(argument, *given, call.device())
        .floating()
        .dtype({norm.weight_dtype})
        .shape(axes, {norm.weight_count()});
    return call.contiguous(*given, call.on_gpu() ? given->dtype : DType::float64);
  };
  norm.weight = weights("weight", args.weight);
  norm.bias = weights("bias", args.bias);
}

template <class Args>
void add_weight_gradients(Norm& norm, const Args& args, Call& call) {
  const bool is_zero = norm.rows == 0;
  norm.grad_weight =
      optional_gradient("grad_weight", args.grad_weight, args.forward.weight, is_zero, call);
  norm.grad_bias = optional_gradient("grad_bias", args.grad_bias, args.forward.bias, is_zero, call);
}

SpareRows spare_rows_of(const LayerNormArgs& args) {
  if (!args.seq_offsets) return {};
  const Device device = args.x.device;
  const int count = count_sequences("seq_offsets", *args.seq_offsets, device);
  return {count, integers_of("seq_offsets", args.seq_offsets, device, "[B + 1]", count + 1),
          integers_of("seq_lengths", args.seq_lengths, device, "[B]", count),
          integers_of("num_targets", args.num_targets, device, "[B]", count)};
}

// The norm of each whole row of `args.x`.
Norm norm_of_rows(const auto& args, Call& call) {
  const Input& x = args.x;
  begin_with_matrix("x", x, call);
  Check("x", x, x.device)
      .shape_if(x.sizes[1] >= 1 && x.sizes[1] <= kMaxNormWidth,
                "[total, dim] with dim from 1 to 4096");
  Norm norm{.rows = x.sizes[0], .groups = 1, .size = static_cast<int>(x.sizes[1])};
  add_weights(norm, args, "[dim]", call);
  return norm;
}

LayerNormParams layer_norm_inputs(const LayerNormArgs& args, Call& call) {
  Norm norm = norm_of_rows(args, call);
  norm.rms = args.rms;
  return {.norm = norm,
          .dtype = args.x.dtype,
          .residual_dtype = args.x.dtype,
          .x = call.rows(args.x),
          .spare = spare_rows_of(args)};
}

GatedNormParams gated_norm_inputs(const GatedNormArgs& args, Call& call) {
  const Shape& sizes = args.x.sizes;
  const Check check("x", args.x, args.x.device);
  check.floating().shape_if(sizes.size() == 3 && sizes[1] >= 1 && sizes[1] <= kMaxHeads &&
                                sizes[2] >= 1 && sizes[2] <= kMaxHeadSize,
                            "[total, H, Dv] with H from 1 to 2^16 and Dv from 1 to 256");
  const auto heads = static_cast<int>(sizes[1]);
  const auto width = static_cast<int>(row_size(sizes));
  check.shape_if(args.group_norm || width <= kMaxNormWidth,
                 "[total, H, Dv] with H Dv at most 4096, or else group_norm");
  call.run_on(args.x.device);
  const int groups = args.group_norm ? heads : 1;
  Norm norm{.rows = sizes[0],
            .groups = groups,
            .size = width / groups,
            .has_group_weights = args.group_norm,
            .rms = args.rms};
  check_range("gate", static_cast<int>(args.gate), 0, static_cast<int>(Gate::identity));
  check_range("concat_parts", static_cast<int>(args.concat_parts), 0,
              args.concat ? static_cast<int>(Concat::ua) : 0);
  add_weights(norm, args, args.group_norm ? "[H]" : "[H Dv]", call);
  return {.norm = norm,
          .dtype = args.x.dtype,
          .row = GatedRow(args),
          .gate = args.gate,
          .dropout = dropout_of(args.dropout, args.seed, call.device()),
          .dropout_rows =
              integers_of("dropout_rows", args.dropout_rows, call.device(), "[total]", norm.rows),
          .x = call.rows(args.x),
          .u = rows_like("u", args.u, args.x.dtype, "[total, H Dv]", {norm.rows, width}, call)};
}

std::string_view gated_axes(const GatedNormParams& params) {
  constexpr std::array<std::string_view, kParts> kAxes{"[total, H Dv]", "[total, 2 H Dv]",
                                                       "[total, 3 H Dv]"};
  return kAxes.at(params.row.before(kGatedPart));
}

Shape gated_shape(const GatedNormParams& params) {
  return {params.norm.rows, std::int64_t{params.row.before(kParts)} * params.norm.width()};
}

GatedNormParams gated_norm_backward_params(const GatedNormBackwardArgs& args, Call& call) {
  const GatedNormArgs& forward = args.forward;
  GatedNormParams params = gated_norm_inputs(forward, call);
  const DType dtype = params.dtype;
  params.is_backward = true;
  params.grad_y =
      rows_like("grad_y", args.grad_y, dtype, gated_axes(params), gated_shape(params), call);
  params.grad_x =
      contiguous_output("grad_x", args.grad_x, dtype, kLikeInput, forward.x.sizes, call);
  params.grad_u = call.output_rows("grad_u", args.grad_u, dtype, kLikeInput, forward.u.sizes);
  add_weight_gradients(params.norm, args, call);
  return params;
}

void run_silu(std::string_view kernel, const Input& x, InputRows grad_y, OutputRows result,
              Call& call) {
  if (element_count(x.sizes) == 0) return;
  choose_and_dispatch(kernel,
                      SiluParams{x.sizes[0], x.sizes[1], x.dtype, call.rows(x), grad_y, result},
                      x.dtype, call);
}

}  // namespace

void plan(const LayerNormArgs& args, Call& call) {
  LayerNormParams params = layer_norm_inputs(args, call);
  const Shape& sizes = args.x.sizes;
  params.dtype = args.dtype.value_or(args.update ? args.update->dtype : args.x.dtype);
  check_beside_residual(args.dtype ? "dtype" : "update", params.dtype, params.residual_dtype);
  if (args.update) {
    params.update = rows_like("update", *args.update, params.dtype, kRowAxes, sizes, call);
  }
  if (args.update || args.prenorm) {
    params.x_new = contiguous_output("x_new", args.x_new, args.x.dtype, kRowAxes, sizes, call);
  }
  params.y = contiguous_output("y", args.y, params.dtype, kRowAxes, sizes, call);
  if (params.norm.rows > 0) choose_and_dispatch("layer_norm", params, params.dtype, call);
}

void plan(const LayerNormBackwardArgs& args, Call& call) {
  if (args.forward.update) reject("update", "none, and the forward's x_new as x", "a tensor");
  LayerNormParams params = layer_norm_inputs(args.forward, call);
  const Input& x = args.forward.x;
  params.is_backward = true;
  params.dtype = args.grad_y.dtype;
  check_beside_residual("grad_y", params.dtype, x.dtype);
  params.grad_y = rows_like("grad_y", args.grad_y, params.dtype, kRowAxes, x.sizes, call);
  if (args.grad_x_new) {
    params.grad_x_new = rows_like("grad_x_new", *args.grad_x_new, x.dtype, kRowAxes, x.sizes, call);
  }
  params.grad_x = contiguous_output("grad_x", args.grad_x, x.dtype, kRowAxes, x.sizes, call);
  add_weight_gradients(params.norm, args, call);
  if (params.norm.rows > 0) choose_and_dispatch("layer_norm_backward", params, params.dtype, call);
}

void plan(const SwishLayerNormArgs& args, Call& call) {
  const Input& x = args.x;
  SwishNormParams params{norm_of_rows(args, call), x.dtype, call.rows(x)};
  params.result = contiguous_output("y", args.y, x.dtype, kRowAxes, x.sizes, call);
  if (params.norm.rows > 0) choose_and_dispatch("swish_layer_norm", params, x.dtype, call);
}

void plan(const SwishLayerNormBackwardArgs& args, Call& call) {
  const Input& x = args.forward.x;
  SwishNormParams params{norm_of_rows(args.forward, call), x.dtype, call.rows(x)};
  params.grad_y = rows_like("grad_y", args.grad_y, x.dtype, kRowAxes, x.sizes, call);
  params.result = contiguous_output("grad_x", args.grad_x, x.dtype, kRowAxes, x.sizes, call);
  add_weight_gradients(params.norm, args, call);
  if (params.norm.rows > 0) choose_and_dispatch("swish_layer_norm_backward", params, x.dtype, call);
}

void plan(const SiluArgs& args, Call& call) {
  const Input& x = args.x;
  begin_with_matrix("x", x, call);
  run_silu("silu", x, {}, contiguous_output("y", args.y, x.dtype, kRowAxes, x.sizes, call), call);
}

void plan(const SiluBackwardArgs& args, Call& call) {
  const Input& x = args.forward.x;
  begin_with_matrix("x", x, call);
  const InputRows grad_y = rows_like("grad_y", args.grad_y, x.dtype, kRowAxes, x.sizes, call);
  run_silu("silu_backward", x, grad_y,
           call.output_rows("grad_x", args.grad_x, x.dtype, kRowAxes, x.sizes), call);
}

void plan(const GatedNormArgs& args, Call& call) {
  GatedNormParams params = gated_norm_inputs(args, call);
  params.y =
      contiguous_output("y", args.y, params.dtype, gated_axes(params), gated_shape(params), call);
  if (params.norm.rows > 0) choose_and_dispatch("gated_norm", params, params.dtype, call);
}

void plan(const GatedNormBackwardArgs& args, Call& call) {
  const GatedNormParams params = gated_norm_backward_params(args, call);
  if (params.norm.rows > 0) choose_and_dispatch("gated_norm_backward", params, params.dtype, call);
}

void plan(const GatedNormRecomputeArgs& args, Call& call) {
  GatedNormParams params = gated_norm_backward_params(args.backward, call);
  if (params.norm.rows == 0) return;
  params.y = {{writable(args.backward.grad_y).data}, params.grad_y.stride};
  choose_and_dispatch("gated_norm_backward", params, params.dtype, call);
  if (call.on_gpu()) return;  // There the backward has written it.
  params.is_backward = false;
  params.norm.grad_weight = params.norm.grad_bias = {};
  dispatch(params, call);
}

void plan(const BiasGradientArgs& args, Call& call) {
  const Input& grad = args.grad_y;
  begin_with_matrix("grad_y", grad, call);
  const DType dtype = args.dtype.value_or(grad.dtype);
  if (dtype != grad.dtype)
    check_dtype("dtype", dtype, {DType::bfloat16, DType::float16, DType::float32});
  // It may be any part of a longer vector.
  const OutputRows sums =
      call.output_rows("grad_bias", args.grad_bias, dtype, "[dim]", {grad.sizes[1]});
  if (sums.stride != 1) reject("grad_bias", "a contiguous output", "a strided one");
  const ColumnSumParams params{.rows = grad.sizes[0],
                               .width = grad.sizes[1],
                               .dtype = grad.dtype,
                               .bias_dtype = dtype,
                               .grad_y = call.rows(grad),
                               .grad_bias = sums.first};
  if (element_count(grad.sizes) == 0)
    return call.enqueue_zeros(params.grad_bias, params.width, dtype);
  choose_and_dispatch("bias_gradient", params, params.dtype, call);
}

}  // namespace hyperfuse::hstu
