// Checked calls of the norms, SiLU and `bias_gradient`, as the back ends see them. Each has
// at least one row and one column.
#pragma once

#include <cstdint>

#include "core/dispatch.hpp"
#include "hstu/norm/formulas.hpp"
#include "hyperfuse/hstu_layer.hpp"
#include "math/dropout.hpp"

namespace hyperfuse::hstu {

// Each row has `groups` runs of `size` values, which are normalised one by one.
struct Norm {
  std::int64_t rows;
  int groups, size;
  Scalar eps = {};
  // Otherwise there is one group, with a weight for each column.
  bool has_group_weights = false;
  bool rms = false;
  // Contiguous, and each may be null. On the CPU, the weight and the bias are widened to double.
  DType weight_dtype = DType::float32;
  InputPtr weight = {}, bias = {};
  OutputPtr grad_weight = {}, grad_bias = {};

  HF_HOST_DEVICE int width() const { return groups * size; }
  HF_HOST_DEVICE int weight_count() const { return has_group_weights ? groups : size; }
  HF_HOST_DEVICE bool has_weight_gradients() const { return grad_weight || grad_bias; }
};

// `x`, `x_new` and their gradients have the residual's type, and the rest `dtype`.
struct LayerNormParams {
  Norm norm;
  DType dtype, residual_dtype;
  InputRows x;
  SpareRows spare = {};
  bool is_backward = false;
  // Forward only.
  InputRows update = {};
  OutputRows y = {}, x_new = {};
  // Backward only.
  InputRows grad_y = {}, grad_x_new = {};
  OutputRows grad_x = {};
};

struct SwishNormParams {
  Norm norm;
  DType dtype;
  InputRows x;
  InputRows grad_y = {};   // Only in the backward.
  OutputRows result = {};  // y, or the gradient of x.
};

// The parts of a concatenated row, in their order. Without `concat` there is only the last.
enum Part : std::uint8_t { kGatePart, kInputPart, kGatedPart, kParts };

struct GatedRow {
  bool has_gate = false, has_input = false;
  bool is_input_normed = false;

  explicit GatedRow(const GatedNormArgs& args)
      : has_gate(args.concat && args.concat_parts != Concat::x),
        has_input(args.concat && args.concat_parts != Concat::u),
        is_input_normed(args.concat && args.concat_parts == Concat::ua) {}

  HF_HOST_DEVICE bool has(int part) const {
    return part == kGatedPart || (part == kGatePart ? has_gate : has_input);
  }
  // The parts that stand before this one. For kParts that is all.
  HF_HOST_DEVICE int before(int part) const {
    return (part > kGatePart && has_gate ? 1 : 0) + (part > kInputPart && has_input ? 1 : 0) +
           (part > kGatedPart ? 1 : 0);
  }
};

struct GatedNormParams {
  Norm norm;
  DType dtype;
  GatedRow row;
  Gate gate;
  Dropout dropout;
  Integers dropout_rows;
  InputRows x, u;
  bool is_backward = false;
  OutputRows y = {};  // A GPU's backward writes it too, if it is not null. It may be `grad_y`.
  // Backward only.
  InputRows grad_y = {};
  OutputRows grad_x = {}, grad_u = {};

  // A group's run in `y` starts at its segment times the size.
  HF_HOST_DEVICE int segment(int part, int group) const {
    return row.before(part) * norm.groups + group;
  }
  HF_HOST_DEVICE std::int64_t dropout_row(std::int64_t number) const {
    return dropout_rows && number < norm.rows ? dropout_rows[number] : number;
  }
};

// result = silu(x), or with `grad_y` its product with silu'(x)
struct SiluParams {
  std::int64_t rows, width;
  DType dtype;
  InputRows x, grad_y;
  OutputRows result;
};

struct ColumnSumParams {
  std::int64_t rows, width;
  DType dtype, bias_dtype;
  InputRows grad_y;
  OutputPtr grad_bias;
};

HF_DECLARE_BACKENDS(LayerNormParams)
HF_DECLARE_BACKENDS(SwishNormParams)
HF_DECLARE_BACKENDS(GatedNormParams)
HF_DECLARE_BACKENDS(SiluParams)
HF_DECLARE_BACKENDS(ColumnSumParams)

}  // namespace hyperfuse::hstu
