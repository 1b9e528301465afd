// A whole HSTU layer as one operator: ours in turn, and PyTorch's matrix products between them.
//
// Knowing the whole layer, the backward can fill one gradient of u, v, q and k in place, add the
// residual's gradient within the norm, and recompute what is cheap. The host makes one call each
// way.
#pragma once

#include <cstdint>
#include <optional>

#include "torch_call.hpp"

namespace hyperfuse::binding {

// The layer's input is x + update. It returns that sum and its own update, so that a stack adds
// each residual within the next layer's norm.
struct LayerArgs {
  // The weights and settings of the parts. Their other tensors are the layer's to fill in.
  hstu::LayerNormArgs input_norm = {};
  hstu::AttentionArgs attention = {};
  hstu::GatedNormArgs gate = {};
  Input uvqk_weight = {}, output_weight = {};  // As torch.nn.Linear has them.
  std::optional<Input> uvqk_bias = std::nullopt, output_bias = std::nullopt;
  std::int64_t heads = 0, qk_dim = 0, v_dim = 0;
  std::optional<std::int64_t> kv_heads = std::nullopt;
  bool silu_on_u_only = false;
  bool recompute = false;
  bool target_aware = true;  // If false, attention ignores `num_targets`.

  Output x_new = {}, next_update = {};
  // For the backward: with `recompute`, only the first.
  Output attended = {}, normed = {}, uvqk = {}, activated = {}, gated = {};
};

// The layer on new items, which it appends to pages. It has no backward.
struct PagedLayerArgs {
  LayerArgs forward = {};
  hstu::PagedAttentionArgs paged = {};  // Its `attention` is the layer's to fill in.
};

// After a forward with an update, `forward.input_norm.x` is its `x_new`.
struct LayerBackwardArgs {
  LayerArgs forward = {};
  std::optional<Input> grad_x_new = std::nullopt;
  Input grad_next_update = {};
  Input attended = {};
  std::optional<Input> normed = std::nullopt, uvqk = std::nullopt, activated = std::nullopt,
                       gated = std::nullopt;

  Output grad_x = {};
  // Each is present if it is wanted.
  std::optional<Output> grad_input_norm_weight, grad_input_norm_bias, grad_uvqk_weight,
      grad_uvqk_bias, grad_bias, grad_time_weights, grad_position_weights, grad_output_norm_weight,
      grad_output_norm_bias, grad_output_weight, grad_output_bias;
};

Results run(const LayerArgs& args);
Results run(const PagedLayerArgs& args);
Results run(const LayerBackwardArgs& args);

}  // namespace hyperfuse::binding
