// Layers of one shape and the same settings, in one call each way. It only spares the host: a layer
// here runs the same kernels as alone.
#include <array>
#include <utility>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "core/reusing_framework.hpp"
#include "hstu/stack/arguments.hpp"

namespace hyperfuse::hstu {
namespace {

constexpr std::int64_t kAlignedElements = kAlignment / 2;

// Calls visit(name, that member of each of the structs) for what has an axis of layers.
void for_each_stacked(const auto& visit, auto&... args) {
  visit("input_norm_weight", args.input_norm.weight...);
  visit("input_norm_bias", args.input_norm.bias...);
  visit("uvqk_weight", args.uvqk_weight...);
  visit("uvqk_bias", args.uvqk_bias...);
  visit("time_weights", args.attention.relative_bias.time_weights...);
  visit("position_weights", args.attention.relative_bias.position_weights...);
  visit("output_norm_weight", args.gate.weight...);
  visit("output_norm_bias", args.gate.bias...);
  visit("output_weight", args.output_weight...);
  visit("output_bias", args.output_bias...);
  visit("seed", args.gate.seed...);
}

const Input* if_present(const Input& tensor) { return &tensor; }
const Input* if_present(const std::optional<Input>& tensor) { return tensor ? &*tensor : nullptr; }

const void* address_of_layer(const Input& stacked, std::int64_t layer) {
  if (stacked.data == nullptr) return nullptr;
  return static_cast<const std::byte*>(stacked.data) +
         layer * stride_of(stacked, 0) * size_of(stacked.dtype);
}

Shape stacked_shape(std::int64_t layers, const Shape& sizes) {
  return {layers, round_up(element_count(sizes), kAlignedElements)};
}

// A tensor for each layer, in the rows of a matrix.
struct PerLayer {
  Input matrix = {};
  Shape sizes = {};  // Of one; empty if there are none.

  Input operator[](std::int64_t layer) const {
    if (sizes.empty()) return {};
    return {address_of_layer(matrix, layer), matrix.dtype, sizes, matrix.device};
  }
};

struct Copy {
  Input source;
  Output target;
};

void plan(const Copy& copy, Call& call) {
  call.run_on(copy.source.device);
  call.enqueue_copy(copy.source, {copy.target.data}, copy.target.dtype);
}

struct Zeros {
  Output columns;  // Of a wider matrix.
};

void plan(const Zeros& zeros, Call& call) {
  const Output& target = zeros.columns;
  call.run_on(target.device);
  call.enqueue_zeros(OutputRows{{target.data}, target.strides[0]}, target.sizes[0], target.sizes[1],
                     target.dtype);
}

// The shapes, the weights and the memory of the layers.
class Stack {
 public:
  Stack(const LayerArgs& args, const Runner& runner)
      : args_(args),
        outer_(*runner.context.framework),
        reusing_(outer_),
        context_(runner.context),
        runner_{context_, runner.stream_of, runner.launched} {
    context_.framework = &reusing_;
    Check("x", x(), x().device).floating().shape_if(x().sizes.size() == 2, "[total, dim]");
    const Shape& first = args.uvqk_weight.sizes;
    const Shape& second = args.output_weight.sizes;
    Check("uvqk_weight", args.uvqk_weight, x().device)
        .floating()
        .shape_if(first.size() == 3 && first[0] >= 1,
                  "[L, (H + Hk) (Dv + Dqk), dim] with L from 1");
    Check("output_weight", args.output_weight, x().device)
        .shape_if(second.size() == 3, "[L, dim, the gate's width]");
    check_range("heads", args.heads, 1, kMaxCount);
    check_range("v_dim", args.v_dim, 1, kMaxHeadSize);
    if (args.attention.bias)
      reject("bias", "none, since layers cannot share its gradient", "a tensor");
    for_each_stacked(
        [&](std::string_view name, const auto& member) {
          if (const Input* stacked = if_present(member)) {
            Check(name, *stacked, x().device)
                .shape_if(stacked->sizes.size() >= 2 && stacked->sizes[0] == layers(),
                          "[L, ...], with a first axis as that of uvqk_weight");
          }
        },
        args);
  }

  const Input& x() const { return args_.input_norm.x; }
  std::int64_t layers() const { return args_.uvqk_weight.sizes[0]; }
  DType dtype() const { return args_.uvqk_weight.dtype; }
  const Runner& runner() const { return runner_; }

  // For a step that is no operator, and so has no kernel to report.
  void run_unlisted(const auto& step) const { run(step, Runner{context_, runner_.stream_of}); }

  // Those of `attended`, `normed`, `uvqk`, `activated` and `gated`.
  std::array<Shape, 5> saved_shapes() const {
    const std::int64_t rows = x().sizes[0];
    const std::int64_t width = args_.uvqk_weight.sizes[1];
    return {{{rows, args_.heads, args_.v_dim},
             x().sizes,
             {rows, width},
             {rows, std::max<std::int64_t>(width - args_.heads * args_.v_dim, 0)},
             {rows, args_.output_weight.sizes[2]}}};
  }

  // Drops the axis of layers from a copy of the arguments.
  static void unstack(LayerArgs& one) {
    for_each_stacked(
        [](std::string_view /*name*/, auto& member) {
          if (if_present(member) == nullptr) return;
          Input& tensor = emplaced(member);
          tensor.sizes.erase(tensor.sizes.begin());
          if (!tensor.strides.empty()) tensor.strides.erase(tensor.strides.begin());
        },
        one);
  }

  // Gives that copy this layer's weights.
  void select(LayerArgs& one, std::int64_t layer) const {
    for_each_stacked(
        [&](std::string_view /*name*/, auto& member, const auto& all) {
          if (const Input* stacked = if_present(all))
            emplaced(member).data = address_of_layer(*stacked, layer);
        },
        one, args_);
  }

  Input result(std::string_view name, const Output& given, DType type, const Shape& sizes) {
    if (!given.sizes.empty()) {
      check_output(name, given, x().device, type, "of this result", sizes);
      return readable(given);
    }
    auto [data, owner] = outer_.allocate(x().device, type, sizes);
    results.add(given, std::move(owner));
    return {data, type, sizes, x().device};
  }

  PerLayer results_of(std::int64_t count, std::string_view name, const Output& given, DType type,
                      const Shape& sizes) {
    Input matrix = result(name, given, type, stacked_shape(count, sizes));
    if (const std::int64_t used = element_count(sizes); count > 0 && used < matrix.sizes[1]) {
      std::byte* rest = static_cast<std::byte*>(writable(matrix).data) + used * size_of(type);
      run_unlisted(
          Zeros{{rest, type, {count, matrix.sizes[1] - used}, x().device, {matrix.sizes[1], 1}}});
    }
    return {std::move(matrix), sizes};
  }

  PerLayer saved_of(std::int64_t count, std::string_view name, const Input& given, DType type,
                    const Shape& sizes) const {
    Check(name, given, x().device)
        .dtype({type})
        .shape("of the forward's", stacked_shape(count, sizes))
        .shape_if(is_contiguous(given), "of a contiguous tensor");
    return {given, sizes};
  }

  // A tensor like x, which replaces what `owner` held.
  Input temporary(DType type, std::shared_ptr<void>& owner) {
    Framework::Allocation memory = reusing_.allocate(x().device, type, x().sizes);
    owner = std::move(memory.owner);
    return {memory.data, type, x().sizes, x().device};
  }

  Results results;

 private:
  const LayerArgs& args_;
  Framework& outer_;
  ReusingFramework reusing_;
  Context context_;
  Runner runner_;
};

constexpr std::array<std::string_view, 5> kSavedNames{
    "saved_attended", "saved_normed", "saved_uvqk", "saved_activated", "saved_gated"};

auto saved_members(auto& args) {
  return std::array{&args.attended, &args.normed, &args.uvqk, &args.activated, &args.gated};
}

auto recomputable_members(auto& args) {
  return std::array{&args.normed, &args.uvqk, &args.activated, &args.gated};
}

// In the order of `for_each_stacked`.
auto gradient_members(auto& args) {
  return std::array{&args.grad_input_norm_weight,  &args.grad_input_norm_bias,
                    &args.grad_uvqk_weight,        &args.grad_uvqk_bias,
                    &args.grad_time_weights,       &args.grad_position_weights,
                    &args.grad_output_norm_weight, &args.grad_output_norm_bias,
                    &args.grad_output_weight,      &args.grad_output_bias};
}

// The results for each weight whose gradient is wanted. `layer` has one layer's shapes.
auto weight_gradients(const LayerBackwardArgs& all, LayerArgs& layer, Stack& stack) {
  const auto wanted = gradient_members(all);
  std::array<PerLayer, wanted.size()> gradients;
  std::size_t number = 0;
  for_each_stacked(
      [&](std::string_view name, const auto& member) {
        const std::size_t i = number++;
        if (i >= wanted.size() || !*wanted[i]) return;
        const Input* weight = if_present(member);
        if (weight == nullptr) reject(name, "a tensor, since its gradient is wanted", "none");
        gradients[i] =
            stack.results_of(stack.layers(), name, **wanted[i], weight->dtype, weight->sizes);
      },
      layer);
  return gradients;
}

}  // namespace

Results run(const StackArgs& args, const Runner& runner) {
  const LayerArgs& all = args.layers;
  Stack stack(all, runner);
  const Input& x = stack.x();
  const std::int64_t last = stack.layers() - 1;
  PerLayer inputs;
  std::array<PerLayer, kSavedNames.size()> saved;
  if (args.has_backward) {
    inputs = stack.results_of(last, "saved_inputs", args.inputs, x.dtype, x.sizes);
    const auto shapes = stack.saved_shapes();
    for (std::size_t i = 0; i < (all.recompute ? 1 : saved.size()); ++i) {
      const Output& given = *saved_members(all)[i];
      if (&given == &all.activated && all.silu_on_u_only) continue;
      saved[i] = stack.results_of(last + 1, kSavedNames[i], given, stack.dtype(), shapes[i]);
    }
  }
  const Input x_new = stack.result("x_new", all.x_new, x.dtype, x.sizes);
  const Input next_update = stack.result("next_update", all.next_update, stack.dtype(), x.sizes);

  LayerArgs one = all;
  Stack::unstack(one);
  one.recompute |= !args.has_backward;
  std::shared_ptr<void> owners[2];  // Of the layers' inputs, in turn.
  for (std::int64_t layer = 0; layer <= last; ++layer) {
    stack.select(one, layer);
    Input input = layer == last ? x_new : inputs[layer];
    if (input.sizes.empty()) input = stack.temporary(x.dtype, owners[layer % 2]);
    one.x_new = writable(input);
    // A layer's first step has read the update before its last step writes the next.
    one.next_update = writable(next_update);
    for (std::size_t i = 0; i < saved.size(); ++i)
      *saved_members(one)[i] = writable(saved[i][layer]);
    run(one, stack.runner());
    one.input_norm.x = std::move(input);
    one.input_norm.update = next_update;
  }
  return std::move(stack.results);
}

Results run(const StackBackwardArgs& args, const Runner& runner) {
  const LayerBackwardArgs& all = args.layers;
  Stack stack(all.forward, runner);
  const Input& x = stack.x();
  const std::int64_t layers = stack.layers();
  const auto shapes = stack.saved_shapes();
  const PerLayer inputs = stack.saved_of(layers - 1, "saved_inputs", args.inputs, x.dtype, x.sizes);
  const PerLayer attended =
      stack.saved_of(layers, kSavedNames[0], all.attended, stack.dtype(), shapes[0]);
  std::array<PerLayer, kSavedNames.size() - 1> saved;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    if (const std::optional<Input>& given = *recomputable_members(all)[i])
      saved[i] = stack.saved_of(layers, kSavedNames[i + 1], *given, stack.dtype(), shapes[i + 1]);
  }
  LayerBackwardArgs one = all;
  Stack::unstack(one.forward);
  const auto wanted = gradient_members(all);
  const auto gradients = weight_gradients(all, one.forward, stack);
  const Input first_grad_x = stack.result("grad_x", all.grad_x, x.dtype, x.sizes);

  std::shared_ptr<void> owners[3];  // Of the inputs' gradients in turn, and of one that is rounded.
  for (std::int64_t layer = layers - 1; layer >= 0; --layer) {
    stack.select(one.forward, layer);
    if (layer < layers - 1) one.forward.input_norm.x = inputs[layer];
    one.attended = attended[layer];
    for (std::size_t i = 0; i < saved.size(); ++i) {
      if (std::optional<Input>& member = *recomputable_members(one)[i]) member = saved[i][layer];
    }
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (*wanted[i]) *gradient_members(one)[i] = writable(gradients[i][layer]);
    }
    const Input grad_x = layer == 0 ? first_grad_x : stack.temporary(x.dtype, owners[layer % 2]);
    one.grad_x = writable(grad_x);
    run(one, stack.runner());
    // The input was a sum, so both of its terms have its gradient.
    one.grad_x_new = one.grad_next_update = grad_x;
    if (layer == 0 || x.dtype == stack.dtype()) continue;
    one.grad_next_update = stack.temporary(stack.dtype(), owners[2]);
    stack.run_unlisted(Copy{grad_x, writable(one.grad_next_update)});
  }
  return std::move(stack.results);
}

}  // namespace hyperfuse::hstu
