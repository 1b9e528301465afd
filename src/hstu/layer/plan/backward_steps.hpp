// The steps of a layer's backward that do not depend on how its first product is cut.
#pragma once

#include "hstu/layer/plan/steps.hpp"

namespace hyperfuse::hstu {

// It makes whatever the forward did not save as late as it can, and frees it as soon as it can.
class BackwardSteps {
 protected:
  BackwardSteps(const LayerBackwardArgs& args, const Runner& runner,
                const Input* target_rows = nullptr)
      : args_(args), runner_(runner), layer_(args.forward, runner, target_rows) {
    const Shape& sizes = layer_.x().sizes;
    layer_.check("grad_next_update", args.grad_next_update, "[total, dim]",
                 {layer_.queries(), sizes[1]});
    layer_.check("saved_normed", args.normed, "[total, dim]", sizes);
    layer_.check("saved_gated", args.gated, "[total, the gate's width]",
                 {layer_.queries(), layer_.gated_width()});
  }

  Held normed() { return args_.normed ? Held{*args_.normed} : layer_.normalise({}, nullptr); }

  // Returns the gradient of attention's result. `grad_product` gets `width` columns, and u's
  // gradient in the first.
  Held through_gate(const Input& u, Held& grad_product, std::int64_t width) {
    const Input& grad = args_.grad_next_update;
    const Held grad_gated =
        layer_.linear(layer_.temporary({}, {}, {layer_.queries(), layer_.gated_width()}), grad,
                      transposed(args_.forward.output_weight));
    grad_product = layer_.temporary({}, {}, {layer_.queries(), width});
    Held grad_attended = layer_.temporary({}, {}, layer_.attended_shape());
    const GatedNormBackwardArgs gate{
        .forward = layer_.gate_args(args_.attended, u),
        .grad_y = grad_gated.view,
        .grad_x = writable(grad_attended.view),
        .grad_u = writable(part_of(grad_product.view, 1, layer_.u_columns())),
        .grad_weight = args_.grad_output_norm_weight,
        .grad_bias = args_.grad_output_norm_bias};
    const bool recomputes = !args_.gated && args_.grad_output_weight;
    const Results of_gate =
        recomputes ? run(GatedNormRecomputeArgs{gate}, runner_) : run(gate, runner_);
    pass_on(of_gate, gate.grad_weight, args_.grad_output_norm_weight);
    pass_on(of_gate, gate.grad_bias, args_.grad_output_norm_bias);
    linear_gradients(args_.gated.value_or(grad_gated.view), grad,
                     wanted(args_.grad_output_weight, args_.forward.output_weight),
                     wanted(args_.grad_output_bias, args_.forward.output_bias));
    return grad_attended;
  }

  // Also through the SiLU that made `vqk` of `products`, if it can. Returns whether that is still
  // to do.
  [[nodiscard]] bool through_attention(Heads vqk, const Heads& products, const Input& grad_attended,
                                       const Heads& grad_vqk) {
    const auto& [grad_v, grad_q, grad_k] = grad_vqk;
    const AttentionBackwardArgs attention{layer_.attention_args(std::move(vqk)),
                                          grad_attended,
                                          writable(grad_q),
                                          writable(grad_k),
                                          writable(grad_v),
                                          args_.grad_bias,
                                          args_.grad_time_weights,
                                          args_.grad_position_weights};
    const SiluAttentionBackwardArgs with_silu{attention, products[1], products[2], products[0]};
    const bool has_silu = !args_.forward.silu_on_u_only;
    // Short sequences have too little work to hide the epilogue's loads.
    constexpr std::int64_t kLeastMeanLength = 256;
    const bool are_long =
        layer_.x().sizes[0] >= kLeastMeanLength * (attention.forward.seq_offsets.sizes[0] - 1);
    const bool is_fused = has_silu && with_silu.is_supported() && are_long;
    const Results of_attention = is_fused ? run(with_silu, runner_) : run(attention, runner_);
    pass_on(of_attention, attention.grad_bias, args_.grad_bias);
    pass_on(of_attention, attention.grad_time_weights, args_.grad_time_weights);
    pass_on(of_attention, attention.grad_position_weights, args_.grad_position_weights);
    return has_silu && !is_fused;
  }

  // In place.
  void through_silu(const Input& x, const Input& grad) const {
    const SiluArgs silu{x};
    run(SiluBackwardArgs{silu, grad, writable(grad)}, runner_);
  }

  // For columns that attention reads. The last two arguments are what the forward has saved.
  Projection projection(const Input& normed, Range64 columns, const std::optional<Input>& product,
                        const std::optional<Input>& activated = {}) {
    if (activated)
      return {product ? Held{*product} : layer_.project({}, normed, columns), {*activated}};
    if (product) return {{*product}, layer_.activate({}, *product)};
    return layer_.project_and_activate(normed, columns, true);
  }

  // Returns the gradient of x.
  Input through_norm(const Input& grad_normed) {
    const Held grad_x = layer_.result("grad_x", args_.grad_x, layer_.x().dtype, layer_.x().sizes);
    results_.add(args_.grad_x, grad_x.owner);
    const LayerNormBackwardArgs norm{layer_.norm_args(),
                                     grad_normed,
                                     args_.grad_x_new,
                                     writable(grad_x.view),
                                     args_.grad_input_norm_weight,
                                     args_.grad_input_norm_bias};
    const Results of_norm = run(norm, runner_);
    pass_on(of_norm, norm.grad_weight, args_.grad_input_norm_weight);
    pass_on(of_norm, norm.grad_bias, args_.grad_input_norm_bias);
    return grad_x.view;
  }

  // The memory for a product's weight's or bias's gradient, if that is wanted.
  std::optional<Input> wanted(const std::optional<Output>& member, const std::optional<Input>& of) {
    if (!member) return {};
    if (!of) reject("a bias's gradient", "none, since the forward has no such input", "a tensor");
    Held result = layer_.result("a product's gradient", *member, of->dtype, of->sizes);
    results_.add(*member, std::move(result.owner));
    return std::move(result.view);
  }

  void linear_gradients(const Input& x, const Input& grad, const std::optional<Input>& of_weight,
                        const std::optional<Input>& of_bias) const {
    if (of_weight) {
      const LinearGradients gradients{x, grad, *of_weight, of_bias};
      if (layer_.is_small()) return run_small(gradients, runner_);
      if (suits_hopper(gradients)) return run_on_hopper(gradients, runner_);
      layer_.linear({*of_weight}, transposed(grad), transposed(x));
    }
    if (of_bias) run(BiasGradientArgs{grad, writable(*of_bias)}, runner_);
  }

  const LayerBackwardArgs& args_;
  const Runner& runner_;
  Layer layer_;
  Results results_;

 private:
  // Makes a part's optional result the layer's.
  void pass_on(const Results& of_part, const std::optional<Output>& from,
               const std::optional<Output>& to) {
    if (from && to) results_.add(*to, of_part.find(*from));
  }
};

}  // namespace hyperfuse::hstu
