// A whole HSTU layer: our operators in turn, and the framework's matrix products between them.
//
// It is not one plan, because each tensor must be freed as soon as it can be. Knowing the whole
// layer, the backward fills one gradient of u, v, q and k in place, adds the residual's gradient
// within the norm, and recomputes what is cheap.
#include <array>
#include <utility>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "hstu/layer/arguments.hpp"
#include "hstu/layer/params.hpp"

namespace hyperfuse::hstu {
namespace {

// A view, with its owner if the layer allocated it. Replacing it by {} frees that memory.
struct Held {
  Input view = {};
  std::shared_ptr<void> owner = {};
};

template <class Void>
BasicTensor<Void> with_strides(BasicTensor<Void> view) {
  if (view.strides.empty()) view.strides = contiguous_strides(view.sizes);
  return view;
}

Input part_of(const Input& whole, int axis, Range64 range) {
  Input view = with_strides(whole);
  const std::int64_t offset = range.begin * view.strides[axis] * size_of(view.dtype);
  if (view.data != nullptr) view.data = static_cast<const std::byte*>(view.data) + offset;
  view.sizes[axis] = range.size();
  return view;
}

Input transposed(const Input& matrix) {
  return {matrix.data,
          matrix.dtype,
          {matrix.sizes[1], matrix.sizes[0]},
          matrix.device,
          {stride_of(matrix, 1), stride_of(matrix, 0)}};
}

struct SmallLinear {
  Device device;
  LinearParams params;

  SmallLinear(const Input& a, const Input& b, const std::optional<Input>& bias, const Input& out)
      : device(a.device),
        params{.a = factor_of(a),
               .b = factor_of(b),
               .columns = static_cast<int>(a.sizes[1]),
               .bias = bias ? static_cast<const float*>(bias->data) : nullptr,
               .bias_stride = bias ? stride_of(*bias, 0) : 0,
               .out = floats_of(out)} {}

  static float* floats_of(const Input& result) {
    return static_cast<float*>(const_cast<void*>(result.data));
  }

  static LinearParams::Factor factor_of(const Input& matrix) {
    return {static_cast<const float*>(matrix.data), stride_of(matrix, 0), stride_of(matrix, 1),
            static_cast<int>(matrix.sizes[0])};
  }
};

void plan(const SmallLinear& linear, Call& call) {
  call.run_on(linear.device);
  call.choose({Backend::cuda, "linear_tf32"});
  if constexpr (kCudaBuilt) sm80::run(linear.params, call);
}

// The steps that the forward makes and the backward may repeat. Each writes to `given`, unless that
// is empty.
class Layer {
 public:
  Layer(const LayerArgs& args, const Runner& runner) : args_(args), runner_(runner) {
    check_range("heads", args.heads, 1, kMaxCount);
    check_range("kv_heads", kv_heads(), 1, args.heads);
    check_range("qk_dim", args.qk_dim, 1, kMaxHeadSize);
    check_range("v_dim", args.v_dim, 1, kMaxHeadSize);
    if (args.attention.q_offsets)
      reject("q_offsets", "none, since each row of x is a query", "a tensor");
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
  std::int64_t kv_heads() const { return args_.kv_heads.value_or(args_.heads); }
  Range64 u_columns() const { return {0, args_.heads * args_.v_dim}; }
  Range64 vqk_columns() const { return {u_columns().end, all_columns().end}; }
  Range64 all_columns() const {
    return {0, (args_.heads + kv_heads()) * (args_.v_dim + args_.qk_dim)};
  }
  std::int64_t gated_width() const { return (args_.gate.concat ? 3 : 1) * u_columns().end; }
  Shape attended_shape() const { return {rows(), args_.heads, args_.v_dim}; }

  // Whether the matrix products are ours. Larger ones are faster in the framework's library.
  bool is_small() const {
    constexpr std::int64_t kMostWeights = 1 << 16;
    constexpr std::int64_t kMostProducts = 1 << 28;
    const std::int64_t weights = x().sizes[1] * std::max(all_columns().end, gated_width());
    return runner_.context.allow_tf32 && x().device.kind == DeviceKind::cuda &&
           dtype() == DType::float32 && weights <= kMostWeights && rows() * weights > 0 &&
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
      run(SmallLinear(input, weight, bias, out.view), runner_);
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

  Held project(const Output& given, const Input& normed, Range64 columns) {
    const std::optional<Input>& bias = args_.uvqk_bias;
    return linear(temporary("uvqk", given, {rows(), columns.size()}), normed,
                  part_of(args_.uvqk_weight, 0, columns),
                  bias ? std::optional(part_of(*bias, 0, columns)) : bias);
  }

  Held activate(const Output& given, const Input& vqk) {
    if (args_.silu_on_u_only) return {vqk};
    Held activated = temporary("activated", given, vqk.sizes);
    run(SiluArgs{vqk, writable(activated.view)}, runner_);
    return activated;
  }

  // The first product for all columns. If it is ours, it also fills `activated`.
  Held project_all(const Input& normed, Held& activated) {
    if (!is_small() || args_.silu_on_u_only) return project(args_.uvqk, normed, all_columns());
    Held uvqk = temporary("uvqk", args_.uvqk, {rows(), all_columns().end});
    activated = temporary("activated", args_.activated, {rows(), vqk_columns().size()});
    SmallLinear product(normed, args_.uvqk_weight, args_.uvqk_bias, uvqk.view);
    product.params.activated = SmallLinear::floats_of(activated.view);
    product.params.first_activated = static_cast<int>(vqk_columns().begin);
    run(product, runner_);
    return uvqk;
  }

  // Returns v, q and k.
  std::array<Input, 3> by_heads(const Input& vqk) const {
    std::int64_t column = 0;
    const auto next = [&](std::int64_t heads, std::int64_t size) {
      Input rows = part_of(vqk, 1, {column, column + heads * size});
      column += heads * size;
      rows.sizes = {rows.sizes[0], heads, size};
      rows.strides = {rows.strides[0], size * rows.strides[1], rows.strides[1]};
      return rows;
    };
    return {next(kv_heads(), args_.v_dim), next(args_.heads, args_.qk_dim),
            next(kv_heads(), args_.qk_dim)};
  }

  AttentionArgs attention_args(const Input& activated) const {
    AttentionArgs attention = args_.attention;
    if (!args_.target_aware) attention.num_targets.reset();
    auto [v, q, k] = by_heads(activated);
    attention.v = std::move(v);
    attention.q = std::move(q);
    attention.k = std::move(k);
    return attention;
  }

  GatedNormArgs gate_args(const Input& attended, const Input& u) const {
    GatedNormArgs gate = args_.gate;
    gate.x = attended;
    gate.u = u;
    return gate;
  }

  Held gate(const Output& given, const Input& attended, const Input& u) {
    Held gated = temporary("gated", given, {rows(), gated_width()});
    GatedNormArgs args = gate_args(attended, u);
    args.y = writable(gated.view);
    run(args, runner_);
    return gated;
  }

 private:
  static constexpr std::int64_t kAlignedElements = 128;

  Framework& framework() const { return *runner_.context.framework; }

  const LayerArgs& args_;
  const Runner& runner_;
  Framework::Allocation shared_;  // Its `data` is the part that is still free.
};

// Makes whatever the forward did not save as late as it can, and frees it as soon as it can.
class Backward {
 public:
  Backward(const LayerBackwardArgs& args, const Runner& runner)
      : args_(args), forward_(args.forward), runner_(runner), layer_(args.forward, runner) {
    const Shape& sizes = layer_.x().sizes;
    const std::int64_t rows = sizes[0];
    layer_.check("grad_next_update", args.grad_next_update, "[total, dim]", sizes);
    layer_.check("saved_normed", args.normed, "[total, dim]", sizes);
    layer_.check("saved_uvqk", args.uvqk, "[total, (H + Hk) (Dv + Dqk)]",
                 {rows, layer_.all_columns().end});
    layer_.check("saved_activated", args.activated, "[total, the columns of v, q and k]",
                 {rows, layer_.vqk_columns().size()});
    layer_.check("saved_gated", args.gated, "[total, the gate's width]",
                 {rows, layer_.gated_width()});
  }

  Results gradients() && {
    normed_ = args_.normed ? Held{*args_.normed} : layer_.normalise({}, nullptr);
    through_attention(through_gate());
    add_linear_gradients(normed_.view, grad_uvqk_.view, args_.grad_uvqk_weight,
                         args_.grad_uvqk_bias);
    const Held grad_normed = layer_.linear(layer_.temporary({}, {}, layer_.x().sizes),
                                           grad_uvqk_.view, transposed(forward_.uvqk_weight));
    const LayerNormBackwardArgs norm{
        layer_.norm_args(),           grad_normed.view,          args_.grad_x_new, args_.grad_x,
        args_.grad_input_norm_weight, args_.grad_input_norm_bias};
    const Results of_norm = run(norm, runner_);
    results_.add(args_.grad_x, of_norm.find(norm.grad_x));
    pass_on(of_norm, norm.grad_weight, args_.grad_input_norm_weight);
    pass_on(of_norm, norm.grad_bias, args_.grad_input_norm_bias);
    return std::move(results_);
  }

 private:
  Held projected(Range64 columns) {
    return args_.uvqk ? Held{part_of(*args_.uvqk, 1, columns)}
                      : layer_.project({}, normed_.view, columns);
  }

  // Returns the gradient of attention's result.
  Held through_gate() {
    const Input& grad = args_.grad_next_update;
    const Held u = projected(layer_.u_columns());
    Held gated{args_.gated.value_or(Input{})};
    if (!args_.gated && args_.grad_output_weight) gated = layer_.gate({}, args_.attended, u.view);
    add_linear_gradients(gated.view, grad, args_.grad_output_weight, args_.grad_output_bias);
    gated = {};

    const Held grad_gated =
        layer_.linear(layer_.temporary({}, {}, {layer_.rows(), layer_.gated_width()}), grad,
                      transposed(forward_.output_weight));
    grad_uvqk_ = layer_.temporary({}, {}, {layer_.rows(), layer_.all_columns().end});
    Held grad_attended = layer_.temporary({}, {}, layer_.attended_shape());
    const GatedNormBackwardArgs gate{
        .forward = layer_.gate_args(args_.attended, u.view),
        .grad_y = grad_gated.view,
        .grad_x = writable(grad_attended.view),
        .grad_u = writable(part_of(grad_uvqk_.view, 1, layer_.u_columns())),
        .grad_weight = args_.grad_output_norm_weight,
        .grad_bias = args_.grad_output_norm_bias};
    const Results of_gate = run(gate, runner_);
    pass_on(of_gate, gate.grad_weight, args_.grad_output_norm_weight);
    pass_on(of_gate, gate.grad_bias, args_.grad_output_norm_bias);
    return grad_attended;
  }

  void through_attention(const Held& grad_attended) {
    const Held vqk = projected(layer_.vqk_columns());
    const Held activated = args_.activated ? Held{*args_.activated} : layer_.activate({}, vqk.view);
    const Input grad_vqk = part_of(grad_uvqk_.view, 1, layer_.vqk_columns());
    const auto [grad_v, grad_q, grad_k] = layer_.by_heads(grad_vqk);
    const AttentionBackwardArgs attention{layer_.attention_args(activated.view),
                                          grad_attended.view,
                                          writable(grad_q),
                                          writable(grad_k),
                                          writable(grad_v),
                                          args_.grad_bias,
                                          args_.grad_time_weights,
                                          args_.grad_position_weights};
    const Results of_attention = run(attention, runner_);
    pass_on(of_attention, attention.grad_bias, args_.grad_bias);
    pass_on(of_attention, attention.grad_time_weights, args_.grad_time_weights);
    pass_on(of_attention, attention.grad_position_weights, args_.grad_position_weights);
    if (forward_.silu_on_u_only) return;
    const SiluArgs silu{vqk.view};
    run(SiluBackwardArgs{silu, grad_vqk, writable(grad_vqk)}, runner_);
  }

  void add_linear_gradients(const Input& x, const Input& grad,
                            const std::optional<Output>& of_weight,
                            const std::optional<Output>& of_bias) {
    if (of_weight) {
      Held out =
          layer_.result("a matrix's gradient", *of_weight, grad.dtype, {grad.sizes[1], x.sizes[1]});
      results_.add(*of_weight, out.owner);
      if (layer_.is_small())
        return add_small_gradients({transposed(grad), transposed(x), {}, out.view}, of_bias);
      layer_.linear(std::move(out), transposed(grad), transposed(x));
    }
    if (!of_bias) return;
    const BiasGradientArgs sum{grad, *of_bias};
    results_.add(*of_bias, run(sum, runner_).find(sum.grad_bias));
  }

  void add_small_gradients(SmallLinear product, const std::optional<Output>& of_bias) {
    product.params.is_split = true;
    if (of_bias) {
      const Held sums =
          layer_.result("a bias's gradient", *of_bias, DType::float32, {product.params.a.rows});
      results_.add(*of_bias, sums.owner);
      product.params.row_sums = SmallLinear::floats_of(sums.view);
    }
    run(product, runner_);
  }

  // Makes a part's optional result the layer's.
  void pass_on(const Results& of_part, const std::optional<Output>& from,
               const std::optional<Output>& to) {
    if (from && to) results_.add(*to, of_part.find(*from));
  }

  const LayerBackwardArgs& args_;
  const LayerArgs& forward_;
  const Runner& runner_;
  Layer layer_;
  Held normed_, grad_uvqk_;
  Results results_;
};

// `attend` runs attention, given its arguments.
Results run_forward(const LayerArgs& args, const Runner& runner, bool has_backward,
                    const auto& attend) {
  Layer layer(args, runner);
  if (args.recompute) layer.share_temporaries(!has_backward);
  Results results;
  // The backward gets the tensor, or else its memory is freed here.
  const auto finish = [&](const Output& member, Held& held) {
    if (!args.recompute) results.add(member, held.owner);
    held = {};
  };
  const Held x_new = layer.result("x_new", args.x_new, layer.x().dtype, layer.x().sizes);
  results.add(args.x_new, x_new.owner);
  Held normed = layer.normalise(args.normed, &x_new);
  Held activated;
  Held uvqk = layer.project_all(normed.view, activated);
  finish(args.normed, normed);
  if (activated.view.sizes.empty())
    activated = layer.activate(args.activated, part_of(uvqk.view, 1, layer.vqk_columns()));
  const Held attended =
      has_backward ? layer.result("attended", args.attended, layer.dtype(), layer.attended_shape())
                   : layer.temporary("attended", args.attended, layer.attended_shape());
  results.add(args.attended, attended.owner);
  AttentionArgs attention = layer.attention_args(activated.view);
  attention.out = writable(attended.view);
  attend(std::move(attention));
  finish(args.activated, activated);
  Held gated = layer.gate(args.gated, attended.view, part_of(uvqk.view, 1, layer.u_columns()));
  finish(args.uvqk, uvqk);
  Held update = layer.result("next_update", args.next_update, layer.dtype(), layer.x().sizes);
  results.add(
      args.next_update,
      layer.linear(std::move(update), gated.view, args.output_weight, args.output_bias).owner);
  finish(args.gated, gated);
  return results;
}

}  // namespace

Results run(const LayerArgs& args, const Runner& runner) {
  return run_forward(args, runner, true,
                     [&](const AttentionArgs& attention) { run(attention, runner); });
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
