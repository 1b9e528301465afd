// The steps of a layer: our operators, and the framework's matrix products between them.
#pragma once

#include <array>
#include <utility>

#include "hstu/layer/arguments.hpp"
#include "hstu/layer/plan/products.hpp"
#include "hstu/layer/plan/views.hpp"
#include "hstu/norm/params.hpp"

namespace hyperfuse::hstu {

// A view, with its owner if the layer allocated it. Replacing it by {} frees that memory.
struct Held {
  Input view = {};
  std::shared_ptr<void> owner = {};
};

using Heads = std::array<Input, 3>;  // v, q and k

// Some columns of the first product, and the last of them as attention reads them.
struct Projection {
  Held product, activated;
};

// The steps that the forward makes and the backward may repeat. Each writes to `given`, unless that
// is empty.
class Layer {
 public:
  // With `target_rows`, all but the norm, k and v is for those rows of x alone.
  Layer(const LayerArgs& args, const Runner& runner, const Input* target_rows = nullptr)
      : args_(args), runner_(runner), target_rows_(target_rows) {
    check_range("heads", args.heads, 1, kMaxCount);
    check_range("kv_heads", kv_heads(), 1, args.heads);
    check_range("qk_dim", args.qk_dim, 1, kMaxHeadSize);
    check_range("v_dim", args.v_dim, 1, kMaxHeadSize);
    if (target_rows != nullptr) {
      Check("target_rows", *target_rows, x().device)
          .shape_if(target_rows->sizes.size() == 1, "[targets]");
    } else if (args.attention.q_offsets) {
      reject("q_offsets", "none, since each row of x is a query", "a tensor");
    }
    Check("x", x(), x().device).shape_if(x().sizes.size() == 2, "[total, dim]");
    const std::int64_t dim = x().sizes[1];
    check("uvqk_weight", args.uvqk_weight, "[(H + Hk) (Dv + Dqk), dim]", {all_columns().end, dim});
    check("uvqk_bias", args.uvqk_bias, "[(H + Hk) (Dv + Dqk)]", {all_columns().end});
    check("output_weight", args.output_weight, "[dim, the gate's width]", {dim, gated_width()});
    check("output_bias", args.output_bias, "[dim]", {dim});
  }

  // Checks a tensor of the matrix products' type.
  void check(std::string_view argument, const Input& given, std::string_view axes,
             const Shape& sizes) const {
    Check(argument, given, x().device).floating().dtype({dtype()}).shape(axes, sizes);
  }

  void check(std::string_view argument, const std::optional<Input>& given, std::string_view axes,
             const Shape& sizes) const {
    if (given) check(argument, *given, axes, sizes);
  }

  const Input& x() const { return args_.input_norm.x; }
  DType dtype() const { return args_.uvqk_weight.dtype; }
  std::int64_t rows() const { return x().sizes[0]; }
  std::int64_t queries() const { return target_rows_ != nullptr ? target_rows_->sizes[0] : rows(); }
  std::int64_t kv_heads() const { return args_.kv_heads.value_or(args_.heads); }
  Range64 u_columns() const { return {0, args_.heads * args_.v_dim}; }
  Range64 vqk_columns() const { return {u_columns().end, all_columns().end}; }
  Range64 all_columns() const {
    return {0, (args_.heads + kv_heads()) * (args_.v_dim + args_.qk_dim)};
  }
  std::int64_t gated_width() const { return GatedRow(args_.gate).before(kParts) * u_columns().end; }
  Shape attended_shape() const { return {queries(), args_.heads, args_.v_dim}; }

  // Whether the matrix products are ours. Larger ones are faster in the framework's library.
  bool is_small() const {
    constexpr std::int64_t kMostWeights = 1 << 16;
    constexpr std::int64_t kMostProducts = 1 << 28;
    const std::int64_t weights = x().sizes[1] * std::max(all_columns().end, gated_width());
    return runner_.context.allow_tf32 && x().device.kind == DeviceKind::cuda &&
           dtype() == DType::float32 && weights <= kMostWeights && queries() * weights > 0 &&
           rows() * weights <= kMostProducts;
  }

  // An allocation costs half as much as a launch, so a small batch takes one for all of the
  // forward's temporaries.
  void share_temporaries(bool with_attended) {
    constexpr std::int64_t kMostElements = 1 << 20;
    constexpr std::int64_t kMostTensors = 5;
    const std::int64_t count = rows() * (x().sizes[1] + all_columns().end + gated_width() +
                                         (args_.silu_on_u_only ? 0 : vqk_columns().size()) +
                                         (with_attended ? u_columns().end : 0));
    if (count == 0 || count > kMostElements) return;
    shared_ = framework().allocate(x().device, dtype(), {count + kMostTensors * kAlignedElements});
  }

  Held result(std::string_view argument, const Output& given, DType type, Shape sizes) const {
    Framework::Allocation memory{given.data};
    if (given.sizes.empty()) {
      memory = framework().allocate(x().device, type, sizes);
    } else {
      check_output(argument, given, x().device, type, "of this result", sizes);
    }
    return {with_strides(Input{memory.data, type, std::move(sizes), x().device}),
            std::move(memory.owner)};
  }

  Held temporary(std::string_view argument, const Output& given, Shape sizes) {
    if (!shared_.owner || !given.sizes.empty())
      return result(argument, given, dtype(), std::move(sizes));
    auto* const first = static_cast<std::byte*>(shared_.data);
    shared_.data = first + round_up(element_count(sizes), kAlignedElements) * size_of(dtype());
    return {with_strides(Input{first, dtype(), std::move(sizes), x().device})};
  }

  // out = input weight^T + bias
  Held linear(Held out, const Input& input, const Input& weight,
              std::optional<Input> bias = {}) const {
    if (is_small()) {
      run_small(Linear{input, weight, std::move(bias), out.view}, runner_);
      return out;
    }
    if (bias) bias = with_strides(std::move(*bias));
    framework().linear(with_strides(input), with_strides(weight), bias, writable(out.view));
    return out;
  }

  LayerNormArgs norm_args() const {
    LayerNormArgs norm = args_.input_norm;
    norm.seq_offsets = args_.attention.seq_offsets;
    norm.seq_lengths = args_.attention.seq_lengths;
    norm.num_targets = args_.attention.num_targets;
    return norm;
  }

  // Also writes `x_new`, if that is not null.
  Held normalise(const Output& given, const Held* x_new) {
    Held normed = temporary("normed", given, x().sizes);
    LayerNormArgs norm = norm_args();
    norm.y = writable(normed.view);
    norm.dtype = dtype();
    norm.prenorm = x_new != nullptr;
    norm.x_new = x_new != nullptr ? writable(x_new->view) : Output{};
    run(norm, runner_);
    return normed;
  }

  // out = x + gated weight^T + bias
  void add_output(const Held& out, const Input& gated) {
    const Linear product{gated, args_.output_weight, args_.output_bias, out.view, {}, x()};
    if (suits_hopper(product) && is_aligned(out.view.data)) return run_on_hopper(product, runner_);
    // The norm is the only kernel that adds two matrices.
    const Held update = linear(temporary({}, {}, x().sizes), gated, product.weight, product.bias);
    run(LayerNormArgs{.x = x(), .update = update.view, .x_new = writable(out.view)}, runner_);
  }

  Held project(const Output& given, const Input& normed, Range64 columns) {
    const Linear product = first_product(normed, columns);
    return linear(temporary("uvqk", given, {normed.sizes[0], columns.size()}), normed,
                  product.weight, product.bias);
  }

  Held activate(const Output& given, const Input& vqk) {
    if (args_.silu_on_u_only) return {vqk};
    Held activated = temporary("activated", given, vqk.sizes);
    run(SiluArgs{vqk, writable(activated.view)}, runner_);
    return activated;
  }

  // Both, for columns of which any of u come first. Unless `keeps_all`, the product may have only
  // those.
  Projection project_and_activate(const Input& normed, Range64 columns, bool keeps_all,
                                  const Output& given = {}, const Output& given_activated = {}) {
    const std::int64_t count = normed.sizes[0];
    const Range64 activated{std::max<std::int64_t>(u_columns().end - columns.begin, 0),
                            columns.size()};
    Linear product = first_product(normed, columns);
    const bool is_on_hopper = !args_.silu_on_u_only && suits_hopper(product) &&
                              activated.begin % (kAlignment / 2) == 0 && is_aligned(given.data) &&
                              is_aligned(given_activated.data);
    if (!is_on_hopper && (args_.silu_on_u_only || !is_small())) {
      const Held whole = project(given, normed, columns);
      return {whole, activate(given_activated, part_of(whole.view, 1, activated))};
    }
    const bool has_all = keeps_all || !is_on_hopper || !given.sizes.empty();
    Projection results{temporary("uvqk", given, {count, has_all ? activated.end : activated.begin}),
                       temporary("activated", given_activated, {count, activated.size()})};
    product.out = results.product.view;
    product.activated = results.activated.view;
    is_on_hopper ? run_on_hopper(product, runner_) : run_small(product, runner_);
    return results;
  }

  // Returns v, q and k.
  Heads by_heads(const Input& vqk) const {
    const Input v = heads_from(vqk, 0, kv_heads(), args_.v_dim);
    const Input q = heads_from(vqk, row_size(v.sizes), args_.heads, args_.qk_dim);
    return {v, q, heads_from(vqk, row_size(v.sizes) + row_size(q.sizes), kv_heads(), args_.qk_dim)};
  }

  AttentionArgs attention_args(Heads vqk) const {
    AttentionArgs attention = args_.attention;
    if (!args_.target_aware) attention.num_targets.reset();
    attention.v = std::move(vqk[0]);
    attention.q = std::move(vqk[1]);
    attention.k = std::move(vqk[2]);
    return attention;
  }

  GatedNormArgs gate_args(const Input& attended, const Input& u) const {
    GatedNormArgs gate = args_.gate;
    gate.x = attended;
    gate.u = u;
    if (target_rows_ != nullptr) gate.dropout_rows = *target_rows_;
    return gate;
  }

  Held gate(const Output& given, const Input& attended, const Input& u) {
    Held gated = temporary("gated", given, {queries(), gated_width()});
    GatedNormArgs args = gate_args(attended, u);
    args.y = writable(gated.view);
    run(args, runner_);
    return gated;
  }

 private:
  static constexpr std::int64_t kAlignedElements = 128;

  Framework& framework() const { return *runner_.context.framework; }

  Linear first_product(const Input& normed, Range64 columns) const {
    const std::optional<Input>& bias = args_.uvqk_bias;
    return {normed, part_of(args_.uvqk_weight, 0, columns),
            bias ? std::optional(part_of(*bias, 0, columns)) : bias};
  }

  const LayerArgs& args_;
  const Runner& runner_;
  const Input* target_rows_;
  Framework::Allocation shared_;  // Its `data` is the part that is still free.
};

}  // namespace hyperfuse::hstu
