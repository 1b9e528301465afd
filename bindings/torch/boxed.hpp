// The boxed PyTorch kernel of an operator, from its argument table.
#pragma once

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "core/argument_table.hpp"
#include "core/layout.hpp"
#include "core/runner.hpp"
#include "torch_framework.hpp"
#include "torch_threads.hpp"

namespace hyperfuse::binding {

// The kernels of the last operator that this thread ran.
inline std::vector<KernelChoice>& last_kernels() {
  thread_local std::vector<KernelChoice> last;
  return last;
}

// A call's tensor arguments. `pop` takes ownership of one value of the dispatcher's stack. It only
// collects tensors, because `describe` can throw, which would leak the values after them.
class Arguments {
 public:
  explicit Arguments(std::size_t count) { tensors_.reserve(count); }

  template <class Member>
  void pop(const table::Tensor<Member>& entry, StableIValue value, auto& /*args*/) {
    tensors_.push_back(entry.traits.optional ? to<MaybeTensor>(value) : to<Tensor>(value));
  }

  template <class Member>
  void pop(const TensorList<Member>& /*entry*/, StableIValue value, auto& /*args*/) {
    lists_.push_back(to<std::vector<Tensor>>(value));
  }

  template <class... Parts>
  void pop(const Setting<Parts...>& entry, StableIValue value, auto& args) {
    unbox(value, entry.member(args));
  }

  template <class Value, class Member>
  void pop(const table::Request<Value, Member>& entry, StableIValue value, auto& args) {
    if (to<Value>(value) != Value{}) entry.member(args).emplace();
  }

  template <class Results>
  void pop(const table::RequestBits<Results>& entry, StableIValue value, auto& args) {
    auto bits = to<std::int64_t>(value);
    table::for_each_entry(entry.results, args, [&](const auto& result, auto& owner) {
      if (std::exchange(bits, bits / 2) % 2 != 0) emplaced(result.member(owner));
    });
  }

  void pop(const table::AllowTf32& /*entry*/, StableIValue value, auto& /*args*/) {
    allows_tf32_ = to<bool>(value);
  }

  bool allows_tf32() const { return allows_tf32_; }

  template <class Member>
  void describe(const table::Tensor<Member>& entry, auto& args) {
    if (const MaybeTensor& tensor = tensors_[next_tensor_++])
      assign(emplaced(entry.member(args)), input(entry.name, *tensor));
  }

  template <class Member>
  void describe(const TensorList<Member>& entry, auto& args) {
    entry.member(args) = memories(entry.name, lists_[next_list_++], entry.traits.in_place);
  }

  void describe(const auto& /*setting*/, auto& /*args*/) {}

 private:
  template <class Value>
  static Value to(StableIValue value) {
    return torch::stable::detail::to<Value>(value);
  }

  // A number that is none of an enum's stays so, for the plan to refuse.
  template <class Enum>
  static Enum as_enum(std::int64_t number) {
    return static_cast<Enum>(std::min<std::uint64_t>(number, UINT8_MAX));
  }

  template <class Value>
  static void unbox(StableIValue value, Value& target) {
    if constexpr (std::is_enum_v<Value>) {
      target = as_enum<Value>(to<std::int64_t>(value));
    } else {
      target = to<Value>(value);
    }
  }

  static void unbox(StableIValue value, std::optional<DType>& target) {
    if (const auto number = to<std::optional<std::int64_t>>(value))
      target = as_enum<DType>(*number);
  }

  static void assign(Input& member, Input view) { member = std::move(view); }
  static void assign(Output& member, Input view) { member = writable(std::move(view)); }

  std::vector<MaybeTensor> tensors_;
  std::vector<std::vector<Tensor>> lists_;
  std::size_t next_tensor_ = 0, next_list_ = 0;
  bool allows_tf32_ = false;
};

inline StableIValue boxed(const std::shared_ptr<void>& owner, bool is_optional) {
  using torch::stable::detail::from;
  const auto* tensor = static_cast<const Tensor*>(owner.get());
  if (is_optional) return from(tensor != nullptr ? MaybeTensor(*tensor) : std::nullopt);
  if (tensor == nullptr) throw std::logic_error("an operator left out a result of its table");
  return from(*tensor);
}

template <const auto& kOperator>
void run_boxed(StableIValue* stack, std::uint64_t argument_count, std::uint64_t /*result_count*/) {
  using table::for_each_entry;
  typename std::remove_reference_t<decltype(kOperator)>::Args args{};
  Arguments arguments(argument_count);
  const StableIValue* next_value = stack;
  for_each_entry(kOperator.arguments, args, [&](const auto& entry, auto& owner) {
    arguments.pop(entry, *next_value++, owner);
  });
  for_each_entry(kOperator.arguments, args,
                 [&](const auto& entry, auto& owner) { arguments.describe(entry, owner); });
  for_each_entry(kOperator.results, args, [](const auto& entry, auto& owner) {
    if (entry.traits.requested) emplaced(entry.member(owner));
  });

  TorchThreads threads;
  TorchFramework framework;
  const Context context{
      .allow_tf32 = arguments.allows_tf32(), .threads = &threads, .framework = &framework};
  last_kernels().clear();
  try {
    const Results results =
        run(std::as_const(args), Runner{context, current_stream, &last_kernels()});
    for_each_entry(kOperator.results, args, [&](const auto& entry, auto& owner) {
      *stack++ = boxed(results.find(emplaced(entry.member(owner))), entry.traits.optional);
    });
  } catch (const std::bad_alloc&) {
    throw_out_of_memory(Device{}, "its working memory");
  }
}

}  // namespace hyperfuse::binding
