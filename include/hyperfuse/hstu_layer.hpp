// What an HSTU layer does between its two matrix products and attention. docs/layer_operators.md
// has the formulas.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` reads only the inputs' descriptions, so the outputs may be set after it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/backend.hpp"
#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::hstu {

// The most values that are normalised together.
inline constexpr int kMaxNormWidth = 4096;

// A weight and a bias have one type, which need not be that of `x`. Their gradients have it too.
struct LayerNormArgs {
  Input x = {};                                // [total, dim]
  std::optional<Input> update = std::nullopt;  // [total, dim], of y's type
  std::optional<Input> weight = std::nullopt;  // [dim]
  std::optional<Input> bias = std::nullopt;    // [dim]
  Output y = {};                               // [total, dim]
  Output x_new = {};  // x + update, of x's type; only with `update` or `prenorm`
  double eps = 1e-6;
  // Of y; by default that of `update`, or else of x. Only a float32 x allows another, narrower one.
  std::optional<DType> dtype = std::nullopt;
  bool prenorm = false;  // Without an update, `x_new` then gets a copy of x.
  // A batch, as attention takes it. If a row of its padding or one of its targets is not finite,
  // its `y` is that of a row of zeros and no gradient passes its norm, so that it reaches no other
  // row.
  std::optional<Input> seq_offsets = std::nullopt;
  std::optional<Input> seq_lengths = std::nullopt;
  std::optional<Input> num_targets = std::nullopt;
};

// After a forward with an update, `forward.x` is its `x_new`, and `grad_x` serves the update too.
struct LayerNormBackwardArgs {
  LayerNormArgs forward = {};  // Without `update`. Its outputs and `dtype` are not used.
  Input grad_y = {};
  std::optional<Input> grad_x_new = std::nullopt;  // The residual's gradient, added to `grad_x`.
  Output grad_x = {};
  std::optional<Output> grad_weight = std::nullopt;
  std::optional<Output> grad_bias = std::nullopt;
};

struct SiluArgs {
  Input x = {};  // [total, width]
  Output y = {};
};

struct SiluBackwardArgs {
  SiluArgs forward = {};  // Its `y` is not used.
  Input grad_y = {};
  Output grad_x = {};  // Any row stride. It may be `grad_y` itself.
};

struct GatedNormArgs {
  Input x = {};                                // [total, H, Dv], attention's result
  Input u = {};                                // [total, H Dv], before its SiLU
  std::optional<Input> weight = std::nullopt;  // [H Dv]; with `group_norm`, [H]
  std::optional<Input> bias = std::nullopt;    // The same.
  std::optional<Input> seed = std::nullopt;    // [1], int64; dropout needs it
  Output y = {};                               // [total, H Dv]; with `concat`, [total, 3 H Dv]
  double eps = 1e-6;
  double dropout = 0;  // Rounded to a multiple of 2^-16.
  bool group_norm = false;
  bool concat = false;
};

struct GatedNormBackwardArgs {
  GatedNormArgs forward = {};  // Its `y` is not used.
  Input grad_y = {};
  Output grad_x = {};
  Output grad_u = {};  // Any row stride.
  std::optional<Output> grad_weight = std::nullopt;
  std::optional<Output> grad_bias = std::nullopt;
};

struct BiasGradientArgs {
  Input grad_y = {};                          // [total, width]
  Output grad_bias = {};                      // [width]
  std::optional<DType> dtype = std::nullopt;  // Of `grad_bias`; by default that of `grad_y`.
};

// x_new = x + update, rounded; y = layer_norm(x_new) weight + bias
void layer_norm(const LayerNormArgs& args, const Context& context);
std::size_t workspace_bytes(const LayerNormArgs& args);

void layer_norm_backward(const LayerNormBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const LayerNormBackwardArgs& args);

void silu(const SiluArgs& args, const Context& context);
std::size_t workspace_bytes(const SiluArgs& args);

void silu_backward(const SiluBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const SiluBackwardArgs& args);

// y = dropout(silu(u) norm(x)); with `concat`, dropout([silu(u), x, silu(u) norm(x)])
void gated_norm(const GatedNormArgs& args, const Context& context);
std::size_t workspace_bytes(const GatedNormArgs& args);

void gated_norm_backward(const GatedNormBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const GatedNormBackwardArgs& args);

// The sum of the rows: the gradient of a matrix product's bias.
void bias_gradient(const BiasGradientArgs& args, const Context& context);
std::size_t workspace_bytes(const BiasGradientArgs& args);

// Which kernel these arguments get. Like `workspace_bytes`, it runs nothing and ignores the
// outputs.
KernelChoice choose_kernel(const LayerNormArgs& args);
KernelChoice choose_kernel(const LayerNormBackwardArgs& args);
KernelChoice choose_kernel(const SiluArgs& args);
KernelChoice choose_kernel(const SiluBackwardArgs& args);
KernelChoice choose_kernel(const GatedNormArgs& args);
KernelChoice choose_kernel(const GatedNormBackwardArgs& args);
KernelChoice choose_kernel(const BiasGradientArgs& args);

}  // namespace hyperfuse::hstu
