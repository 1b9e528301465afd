// The boxed PyTorch kernel of an operator, from its argument table.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/argument_table.hpp"
#include "hstu_layer.hpp"
#include "torch_call.hpp"

namespace hyperfuse::binding {

// Each `pop` takes ownership of one value of the dispatcher's stack. Tensors are only collected:
// describing one can throw, which would leak the values after it.
template <class Member>
void pop(const table::Tensor<Member>& entry, StableIValue value, auto& /*args*/,
         std::vector<MaybeTensor>& tensors) {
  using torch::stable::detail::to;
  tensors.push_back(entry.traits.optional ? to<MaybeTensor>(value) : to<Tensor>(value));
}

template <class Value>
void unbox(StableIValue value, Value& target) {
  target = torch::stable::detail::to<Value>(value);
}

// A number that is no DType stays one, for the plan to refuse.
inline void unbox(StableIValue value, std::optional<DType>& target) {
  if (const auto number = torch::stable::detail::to<std::optional<std::int64_t>>(value)) {
    target = static_cast<DType>(std::min<std::uint64_t>(*number, UINT8_MAX));
  }
}

template <class... Parts>
void pop(const table::Setting<Parts...>& entry, StableIValue value, auto& args,
         std::vector<MaybeTensor>& /*tensors*/) {
  unbox(value, entry.member(args));
}

template <class Value, class Member>
void pop(const table::Request<Value, Member>& entry, StableIValue value, auto& args,
         std::vector<MaybeTensor>& /*tensors*/) {
  if (torch::stable::detail::to<Value>(value) != Value{}) entry.member(args).emplace();
}

inline void assign(Input& member, Input view) { member = std::move(view); }
inline void assign(Output& member, Input view) { member = writable(std::move(view)); }

template <class Entry>
inline constexpr bool kIsTensor = false;
template <class Member>
inline constexpr bool kIsTensor<table::Tensor<Member>> = true;

template <const auto& kOperator>
void run_boxed(StableIValue* stack, std::uint64_t argument_count, std::uint64_t /*result_count*/) {
  typename std::remove_reference_t<decltype(kOperator)>::Args args{};
  std::vector<MaybeTensor> tensors;
  tensors.reserve(argument_count);
  const StableIValue* next_value = stack;
  table::for_each_entry(kOperator.arguments, args, [&](const auto& entry, auto& owner) {
    pop(entry, *next_value++, owner, tensors);
  });
  auto next_tensor = tensors.cbegin();
  table::for_each_entry(
      kOperator.arguments, args, [&]<class Entry>(const Entry& entry, auto& owner) {
        if constexpr (kIsTensor<Entry>) {
          if (const MaybeTensor& tensor = *next_tensor++)
            assign(table::emplaced(entry.member(owner)), input(entry.name, *tensor));
        }
      });
  table::for_each_entry(kOperator.results, args, [](const auto& entry, auto& owner) {
    if (entry.traits.requested) table::emplaced(entry.member(owner));
  });

  last_kernels().clear();
  const Results results = run(args);
  table::for_each_entry(kOperator.results, args, [&](const auto& entry, auto& owner) {
    *stack++ = results.boxed(table::emplaced(entry.member(owner)), entry.traits.optional);
  });
}

}  // namespace hyperfuse::binding
