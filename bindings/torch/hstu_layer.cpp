#include "hstu_layer.hpp"

#include <array>
#include <utility>

#include "core/check.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "hstu/params.hpp"

namespace hyperfuse::binding {
namespace {

// A view, with its tensor if the layer made it. Replacing it by {} frees that memory.
struct Held {
  Input view = {};
  MaybeTensor tensor = std::nullopt;

  static Held of(const Tensor& tensor) { return {input("a result", tensor), tensor}; }
  static Held of(const Output& given) {
    return {{given.data, given.dtype, given.sizes, given.device, given.strides}};
  }
  static Held of(const Results& results, const Output& member) {
    return member.sizes.empty() ? of(results.at(member)) : of(member);
  }
};

Input part_of(Input view, int axis, Range64 range) {
  const std::int64_t offset = range.begin * view.strides[axis] * size_of(view.dtype);
  if (view.data != nullptr) view.data = static_cast<const std::byte*>(view.data) + offset;
  view.sizes[axis] = range.size();
  return view;
}

Input transposed(Input matrix) {
  std::swap(matrix.sizes[0], matrix.sizes[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

// x weight^T + bias, into `given` if that has memory. Autocast leaves the forms with `out` alone.
Held linear(const Input& x, const Input& weight, const std::optional<Input>& bias = std::nullopt,
            const Output& given = {}) {
  using torch::stable::detail::from;
  const Held result = given.sizes.empty()
                          ? Held::of(allocate(x.device, x.dtype, {x.sizes[0], weight.sizes[0]}))
                          : Held::of(given);
  const Tensor out = result.tensor ? *result.tensor : tensor_of(result.view);
  // Without a bias, `linear` would only dispatch to `t`, `matmul` and `mm` in turn.
  std::array stack{from(tensor_of(x)), from(tensor_of(bias ? weight : transposed(weight))),
                   bias ? from(MaybeTensor(tensor_of(*bias))) : from(out),
                   bias ? from(out) : StableIValue{}};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(bias ? "aten::linear" : "aten::mm", "out",
                                               stack.data(), TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // Releases the returned reference.
  return result;
}

// One allocation for the tensors that a forward does not return, since each costs half as much as
// a launch. A large batch gets none: its tensors come and go in turn.
class Temporaries {
 public:
  Temporaries() = default;

  Temporaries(const Input& x, DType dtype, std::int64_t columns)
      : dtype_(dtype), device_(x.device) {
    const std::int64_t count = x.sizes[0] * columns;
    if (count == 0 || count > kMostElements) return;
    memory_ = allocate(device_, dtype, {count + kMostTensors * kAlignedElements});
    next_ = static_cast<std::byte*>(memory_->mutable_data_ptr());
  }

  // Empty, for the operator to allocate, if there is no memory here.
  Output take(const Shape& sizes) {
    if (!memory_) return {};
    const std::int64_t bytes = round_up(element_count(sizes), kAlignedElements) * size_of(dtype_);
    return {std::exchange(next_, next_ + bytes), dtype_, sizes, device_, contiguous_strides(sizes)};
  }

 private:
  static constexpr std::int64_t kMostElements = 1 << 20;
  static constexpr std::int64_t kMostTensors = 5;
  static constexpr std::int64_t kAlignedElements = 128;

  DType dtype_ = DType::float32;
  Device device_;
  MaybeTensor memory_;
  std::byte* next_ = nullptr;
};

// The steps that the forward makes and the backward may repeat.
class Layer {
 public:
  explicit Layer(const LayerArgs& args) : args_(args) {
    check_range("heads", args.heads, 1, hstu::kMaxCount);
    check_range("kv_heads", kv_heads(), 1, args.heads);
    check_range("qk_dim", args.qk_dim, 1, hstu::kMaxHeadSize);
    check_range("v_dim", args.v_dim, 1, hstu::kMaxHeadSize);
    const Input& x = args.input_norm.x;
    Check("x", x, x.device).shape_if(x.sizes.size() == 2, "[total, dim]");
    const std::int64_t dim = x.sizes[1];
    check("uvqk_weight", args.uvqk_weight, "[(H + Hk) (Dv + Dqk), dim]", {all_columns().end, dim});
    check("uvqk_bias", args.uvqk_bias, "[(H + Hk) (Dv + Dqk)]", {all_columns().end});
    check("output_weight", args.output_weight, "[dim, the gate's width]", {dim, gated_width()});
    check("output_bias", args.output_bias, "[dim]", {dim});
  }

  // A tensor of the matrix products' type.
  void check(std::string_view argument, const std::optional<Input>& given, std::string_view axes,
             const Shape& sizes) const {
    if (!given) return;
    Check(argument, *given, args_.input_norm.x.device)
        .floating()
        .dtype({args_.uvqk_weight.dtype})
        .shape(axes, sizes);
  }

  std::int64_t kv_heads() const { return args_.kv_heads.value_or(args_.heads); }
  Range64 u_columns() const { return {0, args_.heads * args_.v_dim}; }
  Range64 vqk_columns() const { return {u_columns().end, all_columns().end}; }
  Range64 all_columns() const {
    return {0, (args_.heads + kv_heads()) * (args_.v_dim + args_.qk_dim)};
  }
  std::int64_t gated_width() const { return (args_.gate.concat ? 3 : 1) * u_columns().end; }

  // Covers one call of each step below, and attention's result unless that is returned.
  void share_temporaries(bool returns_attended) {
    const Input& x = args_.input_norm.x;
    temporaries_ = {x, args_.uvqk_weight.dtype,
                    x.sizes[1] + all_columns().end + gated_width() +
                        (args_.silu_on_u_only ? 0 : vqk_columns().size()) +
                        (returns_attended ? 0 : u_columns().end)};
  }

  Output take_attended() { return temporaries_.take({rows(), args_.heads, args_.v_dim}); }

  hstu::LayerNormArgs norm_args() const {
    hstu::LayerNormArgs norm = args_.input_norm;
    norm.seq_offsets = args_.attention.seq_offsets;
    norm.seq_lengths = args_.attention.seq_lengths;
    norm.num_targets = args_.attention.num_targets;
    return norm;
  }

  // Sets `x_new` if it is not null.
  Held normalise(MaybeTensor* x_new) {
    hstu::LayerNormArgs norm = norm_args();
    norm.y = temporaries_.take(norm.x.sizes);
    norm.dtype = args_.uvqk_weight.dtype;
    norm.prenorm = x_new != nullptr;
    const Results results = binding::run(norm);
    if (x_new != nullptr) *x_new = results.at(norm.x_new);
    return Held::of(results, norm.y);
  }

  Held project(const Input& normed, Range64 columns) {
    const std::optional<Input>& bias = args_.uvqk_bias;
    return linear(normed, part_of(args_.uvqk_weight, 0, columns),
                  bias ? std::optional(part_of(*bias, 0, columns)) : bias,
                  temporaries_.take({rows(), columns.size()}));
  }

  Held activate(const Input& vqk) {
    if (args_.silu_on_u_only) return {vqk};
    const hstu::SiluArgs silu{vqk, temporaries_.take(vqk.sizes)};
    return Held::of(binding::run(silu), silu.y);
  }

  // v, q and k.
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

  hstu::AttentionArgs attention_args(const Input& activated) const {
    hstu::AttentionArgs attention = args_.attention;
    if (!args_.target_aware) attention.num_targets.reset();
    auto [v, q, k] = by_heads(activated);
    attention.v = std::move(v);
    attention.q = std::move(q);
    attention.k = std::move(k);
    return attention;
  }

  hstu::GatedNormArgs gate_args(const Input& attended, const Input& u) const {
    hstu::GatedNormArgs gate = args_.gate;
    gate.x = attended;
    gate.u = u;
    return gate;
  }

  Held gate(const Input& attended, const Input& u) {
    hstu::GatedNormArgs args = gate_args(attended, u);
    args.y = temporaries_.take({rows(), gated_width()});
    return Held::of(binding::run(args), args.y);
  }

 private:
  std::int64_t rows() const { return args_.input_norm.x.sizes[0]; }

  const LayerArgs& args_;
  Temporaries temporaries_;
};

// Makes whatever the forward did not save as late as it can, and frees it as soon as it can.
class Backward {
 public:
  explicit Backward(const LayerBackwardArgs& args)
      : args_(args), forward_(args.forward), layer_(args.forward) {
    const Shape& sizes = forward_.input_norm.x.sizes;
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

  Results run() && {
    normed_ = args_.normed ? Held{*args_.normed} : layer_.normalise(nullptr);
    through_attention(through_gate());
    hstu::LayerNormBackwardArgs norm{.forward = layer_.norm_args(),
                                     .grad_x_new = args_.grad_x_new,
                                     .grad_weight = args_.grad_input_norm_weight,
                                     .grad_bias = args_.grad_input_norm_bias};
    add_linear_gradients(normed_.view, grad_uvqk_.view, args_.grad_uvqk_weight,
                         args_.grad_uvqk_bias);
    const Held grad_normed = linear(grad_uvqk_.view, transposed(forward_.uvqk_weight));
    norm.grad_y = grad_normed.view;
    const Results of_norm = binding::run(norm);
    results_.add(args_.grad_x, of_norm.at(norm.grad_x));
    add(args_.grad_input_norm_weight, of_norm.find(norm.grad_weight));
    add(args_.grad_input_norm_bias, of_norm.find(norm.grad_bias));
    return std::move(results_);
  }

 private:
  Held projected(Range64 columns) {
    return args_.uvqk ? Held{part_of(*args_.uvqk, 1, columns)}
                      : layer_.project(normed_.view, columns);
  }

  // Returns the gradient of attention's result.
  Held through_gate() {
    const Input& grad = args_.grad_next_update;
    const Held u = projected(layer_.u_columns());
    Held gated{args_.gated.value_or(Input{})};
    if (!args_.gated && args_.grad_output_weight) gated = layer_.gate(args_.attended, u.view);
    add_linear_gradients(gated.view, grad, args_.grad_output_weight, args_.grad_output_bias);
    gated = {};

    const Held grad_gated = linear(grad, transposed(forward_.output_weight));
    grad_uvqk_ =
        Held::of(allocate(grad.device, grad.dtype, {grad.sizes[0], layer_.all_columns().end}));
    const hstu::GatedNormBackwardArgs gate{
        .forward = layer_.gate_args(args_.attended, u.view),
        .grad_y = grad_gated.view,
        .grad_u = writable(part_of(grad_uvqk_.view, 1, layer_.u_columns())),
        .grad_weight = args_.grad_output_norm_weight,
        .grad_bias = args_.grad_output_norm_bias};
    const Results of_gate = binding::run(gate);
    add(args_.grad_output_norm_weight, of_gate.find(gate.grad_weight));
    add(args_.grad_output_norm_bias, of_gate.find(gate.grad_bias));
    return Held::of(of_gate.at(gate.grad_x));
  }

  void through_attention(const Held& grad_attended) {
    const Held vqk = projected(layer_.vqk_columns());
    const Held activated = args_.activated ? Held{*args_.activated} : layer_.activate(vqk.view);
    const Input grad_vqk = part_of(grad_uvqk_.view, 1, layer_.vqk_columns());
    const auto [grad_v, grad_q, grad_k] = layer_.by_heads(grad_vqk);
    const hstu::AttentionBackwardArgs attention{layer_.attention_args(activated.view),
                                                grad_attended.view,
                                                writable(grad_q),
                                                writable(grad_k),
                                                writable(grad_v),
                                                args_.grad_bias,
                                                args_.grad_time_weights,
                                                args_.grad_position_weights};
    const Results of_attention = binding::run(attention);
    add(args_.grad_bias, of_attention.find(attention.grad_bias));
    add(args_.grad_time_weights, of_attention.find(attention.grad_time_weights));
    add(args_.grad_position_weights, of_attention.find(attention.grad_position_weights));
    if (forward_.silu_on_u_only) return;
    const hstu::SiluArgs silu{vqk.view};
    binding::run(hstu::SiluBackwardArgs{silu, grad_vqk, writable(grad_vqk)});
  }

  void add_linear_gradients(const Input& x, const Input& grad,
                            const std::optional<Output>& of_weight,
                            const std::optional<Output>& of_bias) {
    if (of_weight) add(of_weight, linear(transposed(grad), transposed(x)).tensor);
    if (!of_bias) return;
    const hstu::BiasGradientArgs sum{grad};
    add(of_bias, binding::run(sum).at(sum.grad_bias));
  }

  void add(const std::optional<Output>& member, MaybeTensor tensor) {
    if (member) results_.add(*member, std::move(tensor));
  }

  const LayerBackwardArgs& args_;
  const LayerArgs& forward_;
  Layer layer_;
  Held normed_, grad_uvqk_;
  Results results_;
};

// `attend` runs attention, given its arguments, and returns its result.
Results run_forward(const LayerArgs& args, bool has_backward, const auto& attend) {
  Layer layer(args);
  if (args.recompute) layer.share_temporaries(has_backward);
  Results results;
  // The backward gets a tensor, or else its memory is freed here.
  const auto finish = [&](const Output& member, Held& held) {
    if (!args.recompute) results.add(member, held.tensor);
    held = {};
  };
  MaybeTensor x_new;
  Held normed = layer.normalise(&x_new);
  results.add(args.x_new, x_new);
  Held uvqk = layer.project(normed.view, layer.all_columns());
  finish(args.normed, normed);
  Held activated = layer.activate(part_of(uvqk.view, 1, layer.vqk_columns()));
  hstu::AttentionArgs attention = layer.attention_args(activated.view);
  if (!has_backward) attention.out = layer.take_attended();
  const Held attended = attend(std::move(attention));
  results.add(args.attended, attended.tensor);
  finish(args.activated, activated);
  Held gated = layer.gate(attended.view, part_of(uvqk.view, 1, layer.u_columns()));
  finish(args.uvqk, uvqk);
  results.add(args.next_update, linear(gated.view, args.output_weight, args.output_bias).tensor);
  finish(args.gated, gated);
  return results;
}

}  // namespace

Results run(const LayerArgs& args) {
  return run_forward(args, true, [](const hstu::AttentionArgs& attention) {
    return Held::of(run(attention), attention.out);
  });
}

Results run(const PagedLayerArgs& args) {
  return run_forward(args.forward, false, [&](hstu::AttentionArgs attention) {
    hstu::PagedAttentionArgs paged = args.paged;
    attention.q_offsets = std::exchange(attention.seq_offsets, {});
    paged.attention = std::move(attention);
    paged.attention.num_targets = args.forward.attention.num_targets;
    paged.target_aware = args.forward.target_aware;
    paged.saturate = false;
    return Held::of(run(paged), paged.attention.out);
  });
}

Results run(const LayerBackwardArgs& args) { return Backward(args).run(); }

}  // namespace hyperfuse::binding
