// A whole HSTU layer, and what it does between its two matrix products and attention.
// docs/layer_operators.md has the formulas.
//
// Every function throws std::invalid_argument for a wrong argument. All but the layer's and the
// stack's do so before they write anything. `workspace_bytes` reads only the inputs' descriptions,
// so the outputs may be set after it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/hstu.hpp"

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
  // The type of y: by default that of `update`, or else of x. Only a float32 x allows a narrower
  // one.
  std::optional<DType> dtype = std::nullopt;
  bool prenorm = false;  // Without an update, `x_new` then gets a copy of x.
  // A batch, as attention takes it. If a row of its padding or one of its targets is not finite,
  // its `y` is that of a row of zeros and no gradient passes its norm, so that it reaches no other
  // row.
  std::optional<Input> seq_offsets = std::nullopt;
  std::optional<Input> seq_lengths = std::nullopt;
  std::optional<Input> num_targets = std::nullopt;
  bool rms = false;  // The mean is not subtracted.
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

struct SwishLayerNormArgs {
  Input x = {};                                // [total, dim]
  std::optional<Input> weight = std::nullopt;  // [dim]
  std::optional<Input> bias = std::nullopt;    // [dim]
  Output y = {};
  double eps = 1e-5;
};

struct SwishLayerNormBackwardArgs {
  SwishLayerNormArgs forward = {};  // Its `y` is not used.
  Input grad_y = {};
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

// What is applied to u.
enum class Gate : std::uint8_t { silu, sigmoid, identity };

// What stands before the gated values: gate(u) and x; either alone; gate(u) and norm(x).
enum class Concat : std::uint8_t { ux, u, x, ua };

struct GatedNormArgs {
  Input x = {};                                // [total, H, Dv], attention's result
  Input u = {};                                // [total, H Dv], before the gate
  std::optional<Input> weight = std::nullopt;  // [H Dv]; with `group_norm`, [H]
  std::optional<Input> bias = std::nullopt;    // Shaped as `weight`.
  std::optional<Input> seed = std::nullopt;    // [1], int64; dropout needs it
  Output y = {};  // [total, H Dv], and H Dv more for each part of `concat`
  double eps = 1e-6;
  double dropout = 0;  // Rounded to a multiple of 2^-16.
  bool group_norm = false;
  bool concat = false;
  Concat concat_parts = Concat::ux;  // Only with `concat`.
  Gate gate = Gate::silu;
  bool rms = false;
  // [total]: each row's number for dropout, if these are some rows of a larger call.
  std::optional<Input> dropout_rows = std::nullopt;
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

// The layer's input is x + update. It returns that sum and its own update, so that a stack adds
// each residual within the next layer's norm.
struct LayerArgs {
  // The parts' weights, settings and batch, with `x` and `update` in the first. The layer fills in
  // their other tensors. Attention takes no `q_offsets`.
  LayerNormArgs input_norm = {};
  AttentionArgs attention = {};
  GatedNormArgs gate = {};
  Input uvqk_weight = {};    // [(H + Hk) (Dv + Dqk), dim]; the rows of u, v, q and k in turn
  Input output_weight = {};  // [dim, the gate's width]
  std::optional<Input> uvqk_bias = std::nullopt, output_bias = std::nullopt;
  std::int64_t heads = 0, qk_dim = 0, v_dim = 0;
  std::optional<std::int64_t> kv_heads = std::nullopt;
  bool silu_on_u_only = false;
  bool recompute = false;    // Frees what a backward can compute again. Set it for inference too.
  bool target_aware = true;  // If false, attention ignores `num_targets`.
  Output x_new = {};         // [total, dim], of x's type; the other outputs have the weights'
  Output next_update = {};   // [total, dim]
  Output attended = {};      // [total, H, Dv]
  // The results of the norm, the first product, SiLU and the gate. A backward computes each one
  // again that it does not get.
  Output normed = {}, uvqk = {}, activated = {}, gated = {};
};

// After a forward with an update, `forward.input_norm.x` is its `x_new`, and it has no `update`.
struct LayerBackwardArgs {
  LayerArgs forward = {};  // Its outputs are not used.
  std::optional<Input> grad_x_new = std::nullopt;
  Input grad_next_update = {};
  Input attended = {};
  std::optional<Input> normed = std::nullopt, uvqk = std::nullopt, activated = std::nullopt,
                       gated = std::nullopt;
  Output grad_x = {};
  // Each is computed if it is present.
  std::optional<Output> grad_input_norm_weight = std::nullopt, grad_input_norm_bias = std::nullopt,
                        grad_uvqk_weight = std::nullopt, grad_uvqk_bias = std::nullopt,
                        grad_bias = std::nullopt, grad_time_weights = std::nullopt,
                        grad_position_weights = std::nullopt,
                        grad_output_norm_weight = std::nullopt,
                        grad_output_norm_bias = std::nullopt, grad_output_weight = std::nullopt,
                        grad_output_bias = std::nullopt;
};

// The layer on new items, which it appends to pages. `seq_offsets` delimit the new rows.
struct PagedLayerArgs {
  LayerArgs forward = {};  // It needs no `attended`.
  // The layer fills in its `attention`, `target_aware` and `saturate`.
  PagedAttentionArgs paged = {};
};

// L layers with the same settings, one after another. They take no dense `bias`.
struct StackArgs {
  // The weights and the `seed` have a first axis of L. `x_new` and `next_update` are the last
  // layer's. Any other output is [L, n], where n is a layer's number of elements, rounded up to a
  // multiple of 8. The elements that this adds are zero.
  LayerArgs layers = {};
  Output inputs = {};  // [L - 1, n]: the other layers' `x_new`
  // A backward needs `inputs` and `attended`, and without `recompute` the other outputs.
  bool has_backward = true;
};

struct StackBackwardArgs {
  // `forward.input_norm.x` is the forward's `x_new`. The weights' gradients are [L, n] too.
  LayerBackwardArgs layers = {};
  Input inputs = {};
};

// These five need the context's `framework`, and no workspace.
void layer(const LayerArgs& args, const Context& context);
void layer_backward(const LayerBackwardArgs& args, const Context& context);
void paged_layer(const PagedLayerArgs& args, const Context& context);
void stack(const StackArgs& args, const Context& context);
void stack_backward(const StackBackwardArgs& args, const Context& context);

// x_new = x + update, rounded; y = layer_norm(x_new) weight + bias
void layer_norm(const LayerNormArgs& args, const Context& context);
std::size_t workspace_bytes(const LayerNormArgs& args);

void layer_norm_backward(const LayerNormBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const LayerNormBackwardArgs& args);

// y = x sigmoid(layer_norm(x) weight + bias)
void swish_layer_norm(const SwishLayerNormArgs& args, const Context& context);
std::size_t workspace_bytes(const SwishLayerNormArgs& args);

void swish_layer_norm_backward(const SwishLayerNormBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const SwishLayerNormBackwardArgs& args);

void silu(const SiluArgs& args, const Context& context);
std::size_t workspace_bytes(const SiluArgs& args);

void silu_backward(const SiluBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const SiluBackwardArgs& args);

// y = dropout([the parts of `concat`, gate(u) norm(x)])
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
KernelChoice choose_kernel(const SwishLayerNormArgs& args);
KernelChoice choose_kernel(const SwishLayerNormBackwardArgs& args);
KernelChoice choose_kernel(const SiluArgs& args);
KernelChoice choose_kernel(const SiluBackwardArgs& args);
KernelChoice choose_kernel(const GatedNormArgs& args);
KernelChoice choose_kernel(const GatedNormBackwardArgs& args);
KernelChoice choose_kernel(const BiasGradientArgs& args);

}  // namespace hyperfuse::hstu
