// An operator's argument table: its arguments and results by name, in the order of its PyTorch
// schema. The schema, the binding's unpacking, and the checks of the settings all follow from it.
//
// Exported programs store schemas. So new arguments go at the end, with `has_default`.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "core/call.hpp"
#include "core/check.hpp"

// Accessors for a member of a struct, and for a member of an optional member, which that creates.
#define HF_MEMBER(path) ([](auto& object) -> auto& { return object.path; })
#define HF_OPTIONAL_MEMBER(group, path) \
  ([](auto& object) -> auto& { return emplaced(object.group).path; })

// Entries for an argument that is named as its member, such as `q` for `attention.q`.
#define HF_TENSOR(path) \
  Tensor { table::last_name(#path), HF_MEMBER(path) }
#define HF_OPTIONAL(path) optional_tensor(table::last_name(#path), HF_MEMBER(path))
#define HF_ADDED(path) added_tensor(table::last_name(#path), HF_MEMBER(path))
#define HF_SETTING(path) \
  Setting { table::last_name(#path), HF_MEMBER(path) }
#define HF_CHECKED(name, check) \
  Setting { #name, HF_MEMBER(name), HF_MEMBER(name), check }

namespace hyperfuse::table {

constexpr std::string_view last_name(std::string_view path) {
  return path.substr(path.rfind('.') + 1);
}

template <class T>
T& emplaced(T& value) {
  return value;
}

template <class T>
T& emplaced(std::optional<T>& value) {
  if (!value) value = T{};
  return *value;
}

struct Traits {
  bool optional = false;     // A tensor that may be None.
  bool symbolic = false;     // An integer that may vary without recompiling.
  bool has_default = false;  // The schema has the default of the struct's member.
  bool requested = false;    // A result that C++ makes optional and this operator always asks for.
  bool in_place = false;     // An argument that the operator writes to.
};

inline constexpr Traits kSymbolic{.symbolic = true}, kAdded{.has_default = true};

// An input, or in a list of results an output.
template <class Member>
struct Tensor {
  std::string_view name;
  Member member;
  Traits traits = {};
};

template <class Member>
constexpr Tensor<Member> optional_tensor(std::string_view name, Member member) {
  return {name, member, {.optional = true}};
}

// The same for an argument that earlier schemas lack.
template <class Member>
constexpr Tensor<Member> added_tensor(std::string_view name, Member member) {
  return {name, member, {.optional = true, .has_default = true}};
}

// A list of contiguous tensors of any type, for a std::vector<Memory>.
template <class Member>
struct TensorList {
  std::string_view name;
  Member member;
  Traits traits = {};
};

// A number or a bool. `load_settings` stores check(name, its value) in `target`, a member of the
// kernel's params. Without those two, the operator's plan reads it.
template <class Member, class Target = std::nullptr_t, class Check = std::nullptr_t>
struct Setting {
  std::string_view name;
  Member member;
  Target target = {};
  Check check = {};
  Traits traits = {};

  constexpr Setting with(Traits others) const { return {name, member, target, check, others}; }
};

// A flag of type `Value` that asks for an optional output.
template <class Value, class Member>
struct Request {
  std::string_view name;
  Member member;
  Traits traits = {};
};

template <class Value, class Member>
constexpr Request<Value, Member> request(std::string_view name, Member member) {
  return {name, member};
}

// One integer in place of a flag for each of `results`, since a schema has at most 64 arguments.
// Bit i asks for result i.
template <class Results>
struct RequestBits {
  std::string_view name;
  Results results;
  Traits traits = {};
};

// The context's `allow_tf32`. PyTorch's stable interface cannot read its own setting.
struct AllowTf32 {
  std::string_view name = "allow_tf32";
  Traits traits = kAdded;
};

// The entries of a member struct, such as the forward's arguments in those of a backward.
template <class Member, class Entries>
struct Group {
  Member member;
  Entries entries;
};

template <class Entries>
constexpr auto of_forward(Entries entries) {
  return Group{HF_MEMBER(forward), entries};
}

// `arguments` and `results` are tuples of the above. A gradient's result is named grad_<its
// argument>.
template <class Struct, class Arguments, class Results>
struct Operator {
  using Args = Struct;

  std::string_view name;
  Arguments arguments;
  Results results;
};

template <class Args, class Arguments, class Results>
constexpr Operator<Args, Arguments, Results> make_operator(std::string_view name,
                                                           Arguments arguments, Results results) {
  return {name, arguments, results};
}

// Calls visit(entry, the struct that it describes) for each entry, in order.
template <class Entries, class Args>
void for_each_entry(const Entries& entries, Args& args, const auto& visit);

template <class Entry, class Args>
void visit_entry(const Entry& entry, Args& args, const auto& visit) {
  if constexpr (requires { entry.name; }) {
    visit(entry, args);
  } else if constexpr (requires { entry.entries; }) {
    for_each_entry(entry.entries, entry.member(args), visit);
  } else {  // A tuple that several tables share.
    for_each_entry(entry, args, visit);
  }
}

template <class Entries, class Args>
void for_each_entry(const Entries& entries, Args& args, const auto& visit) {
  std::apply([&](const auto&... entry) { (visit_entry(entry, args, visit), ...); }, entries);
}

void load_settings(const auto& arguments, const auto& args, auto& params) {
  for_each_entry(arguments, args, [&](const auto& entry, const auto& owner) {
    if constexpr (requires { entry.target(params); }) {
      entry.target(params) = entry.check(entry.name, entry.member(owner));
    }
  });
}

// A value's type and its spelling in a schema.
struct SchemaValue {
  std::string type, text;
};

inline SchemaValue schema_value(bool value) { return {"bool", value ? "True" : "False"}; }
inline SchemaValue schema_value(std::int64_t value) { return {"int", std::to_string(value)}; }
// By its number, which no release changes.
template <class Enum>
  requires std::is_enum_v<Enum>
SchemaValue schema_value(Enum value) {
  return schema_value(static_cast<std::int64_t>(value));
}

inline SchemaValue schema_value(double value) {
  std::array<char, 32> text{};
  char* end = std::to_chars(text.begin(), text.end(), value, std::chars_format::scientific).ptr;
  return {"float", {text.data(), end}};
}

template <class T>
SchemaValue schema_value(const std::optional<T>& value) {
  const SchemaValue inner = schema_value(value.value_or(T{}));
  return {inner.type + "?", value ? inner.text : "None"};
}

template <class Member>
SchemaValue schema_value(const Tensor<Member>& entry, auto& /*args*/) {
  return {entry.traits.optional ? "Tensor?" : "Tensor", "None"};
}

template <class Member>
SchemaValue schema_value(const TensorList<Member>& /*entry*/, auto& /*args*/) {
  return {"Tensor[]", "[]"};
}

template <class... Parts>
SchemaValue schema_value(const Setting<Parts...>& entry, auto& args) {
  const SchemaValue value = schema_value(entry.member(args));
  return {entry.traits.symbolic ? "SymInt" : value.type, value.text};
}

template <class Value, class Member>
SchemaValue schema_value(const Request<Value, Member>& /*entry*/, auto& /*args*/) {
  return schema_value(Value{});
}

template <class Results>
SchemaValue schema_value(const RequestBits<Results>& /*entry*/, auto& /*args*/) {
  return schema_value(std::int64_t{0});
}

inline SchemaValue schema_value(const AllowTf32& /*entry*/, auto& /*args*/) {
  return schema_value(false);
}

// `verbose` adds every default and the results' names, which the registered schema must not have.
template <class Op>
std::string schema_of(const Op& op, bool verbose = false) {
  typename Op::Args defaults{};
  std::string arguments;
  char alias = 'a';
  for_each_entry(op.arguments, defaults, [&](const auto& entry, auto& owner) {
    SchemaValue value = schema_value(entry, owner);
    if (entry.traits.in_place)
      value.type.insert(std::string_view("Tensor").size(), {'(', alias++, '!', ')'});
    arguments.append(arguments.empty() ? "" : ", ")
        .append(value.type)
        .append(" ")
        .append(entry.name);
    if (verbose || entry.traits.has_default) arguments.append("=").append(value.text);
  });
  std::string results;
  for_each_entry(op.results, defaults, [&](const auto& entry, auto& owner) {
    results.append(results.empty() ? "" : ", ").append(schema_value(entry, owner).type);
    if (verbose) results.append(" ").append(entry.name);
  });
  return std::string(op.name) + "(" + arguments + ") -> (" + results + ")";
}

}  // namespace hyperfuse::table

namespace hyperfuse {
using table::added_tensor, table::emplaced, table::Group, table::kAdded, table::kSymbolic,
    table::make_operator, table::of_forward, table::optional_tensor, table::request, table::Setting,
    table::Tensor, table::TensorList;
}  // namespace hyperfuse
