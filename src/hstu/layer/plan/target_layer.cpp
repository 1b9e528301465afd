// A last layer that computes v and k for every row, and all else for the targets alone. So its
// first product is two: of u and q, and of v and k.
#include "hstu/layer/plan/backward_steps.hpp"
#include "hstu/target_rows/arguments.hpp"

namespace hyperfuse::hstu {
namespace {

// The first product's two parts.
class Columns {
 public:
  Columns(const Layer& layer, const LayerArgs& args)
      : of_q{layer.u_columns().end, layer.u_columns().end + args.heads * args.qk_dim},
        of_uq{0, of_q.end},
        of_vk{of_q.end, layer.all_columns().end},
        args_(args),
        kv_heads_(layer.kv_heads()) {}

  Heads by_heads(const Input& q, const Input& vk) const {
    return {heads_from(vk, 0, kv_heads_, args_.v_dim), heads_from(q, 0, args_.heads, args_.qk_dim),
            heads_from(vk, kv_heads_ * args_.v_dim, kv_heads_, args_.qk_dim)};
  }

  Range64 of_q, of_uq, of_vk;

 private:
  const LayerArgs& args_;
  std::int64_t kv_heads_;
};

Held taken(Held out, const Input& rows, const Input& from, const Runner& runner) {
  run(MoveRows{rows, from, writable(out.view)}, runner);
  return out;
}

class Backward : BackwardSteps {
 public:
  Backward(const TargetLayerBackwardArgs& args, const Runner& runner)
      : BackwardSteps(args, runner, &args.target_rows),
        rows_(args.target_rows),
        grad_x_targets_(args.grad_x_targets),
        columns_(layer_, args.forward) {
    layer_.check("saved_uvqk", args.uvqk, "[total, Hk (Dv + Dqk)]",
                 {layer_.rows(), columns_.of_vk.size()});
    if (grad_x_targets_) {
      Check("grad_x_targets", *grad_x_targets_, layer_.x().device)
          .dtype({layer_.x().dtype})
          .shape("[targets, dim]", args.grad_next_update.sizes);
    }
  }

  Results gradients() && {
    normed_ = normed();
    normed_targets_ =
        taken(layer_.temporary({}, {}, args_.grad_next_update.sizes), rows_, normed_.view, runner_);
    through_gate_and_attention();
    of_weight_ = wanted(args_.grad_uvqk_weight, args_.forward.uvqk_weight);
    of_bias_ = wanted(args_.grad_uvqk_bias, args_.forward.uvqk_bias);
    const Held grad_normed = through_product(normed_.view, grad_vk_.view, columns_.of_vk);
    add_to(grad_normed.view,
           through_product(normed_targets_.view, grad_uq_.view, columns_.of_uq).view);
    const Input grad_x = through_norm(grad_normed.view);
    if (grad_x_targets_) add_to(grad_x, *grad_x_targets_);
    return std::move(results_);
  }

 private:
  void through_gate_and_attention() {
    const auto [uq, q] = layer_.project_and_activate(normed_targets_.view, columns_.of_uq, true);
    const Held grad_attended =
        through_gate(part_of(uq.view, 1, layer_.u_columns()), grad_uq_, columns_.of_uq.size());
    const auto [vk, activated] = projection(normed_.view, columns_.of_vk, args_.uvqk);
    const Input before_q = part_of(uq.view, 1, columns_.of_q);
    const Input grad_q = part_of(grad_uq_.view, 1, columns_.of_q);
    grad_vk_ = layer_.temporary({}, {}, vk.view.sizes);
    if (through_attention(columns_.by_heads(q.view, activated.view),
                          columns_.by_heads(before_q, vk.view), grad_attended.view,
                          columns_.by_heads(grad_q, grad_vk_.view))) {
      through_silu(before_q, grad_q);
      through_silu(vk.view, grad_vk_.view);
    }
  }

  // Fills these columns' share of the weights' gradients, and returns the gradient of `x`.
  Held through_product(const Input& x, const Input& grad, Range64 columns) {
    const auto share = [&](const std::optional<Input>& whole) {
      return whole ? std::optional(part_of(*whole, 0, columns)) : whole;
    };
    linear_gradients(x, grad, share(of_weight_), share(of_bias_));
    return layer_.linear(layer_.temporary({}, {}, x.sizes), grad,
                         transposed(part_of(args_.forward.uvqk_weight, 0, columns)));
  }

  void add_to(const Input& whole, const Input& of_targets) const {
    run(MoveRows{rows_, of_targets, writable(whole), true}, runner_);
  }

  const Input& rows_;
  const std::optional<Input>& grad_x_targets_;
  Columns columns_;
  Held normed_, normed_targets_, grad_uq_, grad_vk_;
  std::optional<Input> of_weight_, of_bias_;
};

}  // namespace

Results run(const TargetLayerArgs& args, const Runner& runner) {
  Layer layer(args, runner, &args.target_rows);
  const Columns columns(layer, args);
  const Input& x = layer.x();
  const Shape target_sizes{layer.queries(), x.sizes[1]};
  Results results;
  const auto result = [&](const Output& member, DType dtype, const Shape& sizes) {
    Held held = layer.result({}, member, dtype, sizes);
    results.add(member, held.owner);
    return held;
  };
  // The backward gets the tensor, or else its memory is freed here.
  const auto finish = [&](const Output& member, Held& held) {
    if (!args.recompute) results.add(member, held.owner);
    held = {};
  };
  const bool has_update = args.input_norm.update.has_value();
  const Held x_new = has_update ? result(args.x_new, x.dtype, x.sizes) : Held{x};
  Held normed = layer.normalise({}, has_update ? &x_new : nullptr);
  taken(result(args.x_targets, x.dtype, target_sizes), args.target_rows, x_new.view, runner);
  auto [uq, q] = layer.project_and_activate(
      taken(layer.temporary({}, {}, target_sizes), args.target_rows, normed.view, runner).view,
      columns.of_uq, false);
  auto [vk, activated] = layer.project_and_activate(normed.view, columns.of_vk, !args.recompute);
  finish(args.normed, normed);
  const Held attended = result(args.attended, layer.dtype(), layer.attended_shape());
  AttentionArgs attention = layer.attention_args(columns.by_heads(q.view, activated.view));
  attention.out = writable(attended.view);
  run(attention, runner);
  q = activated = {};
  finish(args.uvqk, vk);
  const Held gated = layer.gate({}, attended.view, part_of(uq.view, 1, layer.u_columns()));
  layer.linear(result(args.next_update, layer.dtype(), target_sizes), gated.view,
               args.output_weight, args.output_bias);
  return results;
}

Results run(const TargetLayerBackwardArgs& args, const Runner& runner) {
  return Backward(args, runner).gradients();
}

}  // namespace hyperfuse::hstu
