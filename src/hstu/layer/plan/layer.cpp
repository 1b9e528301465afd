// A whole HSTU layer.
//
// It is not one plan, because each tensor must be freed as soon as it can be. Knowing the whole
// layer, the backward fills one gradient of u, v, q and k in place, adds the residual's gradient
// within the norm, and recomputes what is cheap.
#include "hstu/layer/plan/backward_steps.hpp"

namespace hyperfuse::hstu {
namespace {

class Backward : BackwardSteps {
 public:
  Backward(const LayerBackwardArgs& args, const Runner& runner) : BackwardSteps(args, runner) {
    layer_.check("saved_uvqk", args.uvqk, "[total, (H + Hk) (Dv + Dqk)]",
                 {layer_.rows(), layer_.all_columns().end});
    layer_.check("saved_activated", args.activated, "[total, the columns of v, q and k]",
                 {layer_.rows(), layer_.vqk_columns().size()});
  }

  Results gradients() && {
    const LayerArgs& forward = args_.forward;
    normed_ = normed();
    Held grad_attended = through_gate(u().view, grad_uvqk_, layer_.all_columns().end);
    through_vqk(std::exchange(grad_attended, {}).view);
    linear_gradients(normed_.view, grad_uvqk_.view,
                     wanted(args_.grad_uvqk_weight, forward.uvqk_weight),
                     wanted(args_.grad_uvqk_bias, forward.uvqk_bias));
    through_norm(layer_
                     .linear(layer_.temporary({}, {}, layer_.x().sizes), grad_uvqk_.view,
                             transposed(forward.uvqk_weight))
                     .view);
    return std::move(results_);
  }

 private:
  Held u() {
    return args_.uvqk ? Held{part_of(*args_.uvqk, 1, layer_.u_columns())}
                      : layer_.project({}, normed_.view, layer_.u_columns());
  }

  void through_vqk(const Input& grad_attended) {
    const Range64 columns = layer_.vqk_columns();
    const auto [vqk, activated] = projection(
        normed_.view, columns,
        args_.uvqk ? std::optional(part_of(*args_.uvqk, 1, columns)) : args_.uvqk, args_.activated);
    const Input grad_vqk = part_of(grad_uvqk_.view, 1, columns);
    if (through_attention(layer_.by_heads(activated.view), layer_.by_heads(vqk.view), grad_attended,
                          layer_.by_heads(grad_vqk)))
      through_silu(vqk.view, grad_vqk);
  }

  Held normed_, grad_uvqk_;
};

// `attend` runs attention, given its arguments. `out` replaces `x_new` and `next_update`, if it is
// not null.
Results run_forward(const LayerArgs& args, const Runner& runner, bool has_backward,
                    const auto& attend, const Output* out = nullptr) {
  Layer layer(args, runner);
  if (args.recompute) layer.share_temporaries(!has_backward);
  Results results;
  // The backward gets the tensor, or else its memory is freed here.
  const auto finish = [&](const Output& member, Held& held) {
    if (!args.recompute) results.add(member, held.owner);
    held = {};
  };
  const Output& sum_member = out != nullptr ? *out : args.x_new;
  Held sum;
  const auto allocate_sum = [&]() -> const Held& {
    sum = layer.result("x_new", sum_member, layer.x().dtype, layer.x().sizes);
    results.add(sum_member, sum.owner);
    return sum;
  };
  Held normed = layer.normalise(args.normed, out != nullptr ? nullptr : &allocate_sum());
  auto [uvqk, activated] = layer.project_and_activate(normed.view, layer.all_columns(),
                                                      !args.recompute, args.uvqk, args.activated);
  finish(args.normed, normed);
  const Held attended =
      has_backward ? layer.result("attended", args.attended, layer.dtype(), layer.attended_shape())
                   : layer.temporary("attended", args.attended, layer.attended_shape());
  results.add(args.attended, attended.owner);
  AttentionArgs attention = layer.attention_args(layer.by_heads(activated.view));
  attention.out = writable(attended.view);
  attend(std::move(attention));
  finish(args.activated, activated);
  Held gated = layer.gate(args.gated, attended.view, part_of(uvqk.view, 1, layer.u_columns()));
  finish(args.uvqk, uvqk);
  if (out != nullptr) {
    layer.add_output(allocate_sum(), gated.view);
  } else {
    Held update = layer.result("next_update", args.next_update, layer.dtype(), layer.x().sizes);
    results.add(
        args.next_update,
        layer.linear(std::move(update), gated.view, args.output_weight, args.output_bias).owner);
  }
  finish(args.gated, gated);
  return results;
}

}  // namespace

Results run(const LayerArgs& args, const Runner& runner) {
  return run_forward(args, runner, true,
                     [&](const AttentionArgs& attention) { run(attention, runner); });
}

Results run(const ResidualLayerArgs& args, const Runner& runner) {
  if (args.input_norm.update) reject("update", "none", "a tensor");
  return run_forward(
      args, runner, true, [&](const AttentionArgs& attention) { run(attention, runner); },
      &args.out);
}

Results run(const PagedLayerArgs& args, const Runner& runner) {
  return run_forward(args.forward, runner, false, [&](AttentionArgs attention) {
    PagedAttentionArgs paged = args.paged;
    attention.q_offsets = std::exchange(attention.seq_offsets, {});
    paged.attention = std::move(attention);
    paged.attention.num_targets = args.forward.attention.num_targets;
    paged.target_aware = args.forward.target_aware;
    paged.saturate = false;
    run(paged, runner);
  });
}

Results run(const LayerBackwardArgs& args, const Runner& runner) {
  return Backward(args, runner).gradients();
}

}  // namespace hyperfuse::hstu
