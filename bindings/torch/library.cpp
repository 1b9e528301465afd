// Registers every operator from its argument table, and the library's queries about itself.
#include <torch/csrc/stable/ops.h>

#include <string>
#include <utility>

#include "boxed.hpp"
#include "hstu/plan/layer_arguments.hpp"
#include "hstu_layer_arguments.hpp"
#include "hyperfuse/backend.hpp"
#include "mhc/plan/arguments.hpp"

namespace hyperfuse::binding {
namespace {

std::string built_backend_names() {
  std::string names;
  for (const Backend backend : built_backends()) {
    names.append(names.empty() ? "" : " ").append(name(backend));
  }
  return names;
}

// `gpu` is a CUDA ordinal, or absent for the CPU.
std::string active_backend_name(std::optional<std::int64_t> gpu) {
  const Device device = gpu ? Device{DeviceKind::cuda, static_cast<int>(*gpu)} : Device{};
  return std::string(name(active_backend(device)));
}

// A line for each kernel of the last operator: the back end, its name and the reason, between tabs.
std::string take_last_kernel() {
  std::string lines;
  for (const KernelChoice& choice : std::exchange(last_kernels(), {})) {
    lines.append(name(choice.backend))
        .append("\t")
        .append(choice.kernel)
        .append("\t")
        .append(choice.reason)
        .append("\n");
  }
  return lines;
}

constexpr auto kOperators = std::tuple_cat(mhc::kOperators, hstu::kOperators, hstu::kLayerOperators,
                                           std::tie(kLayer, kLayerBackward, kPagedLayer));

// Calls body<kOperator>() for each.
template <std::size_t kIndex = 0>
void for_each_operator(const auto& body) {
  if constexpr (kIndex < std::tuple_size_v<decltype(kOperators)>) {
    body.template operator()<std::get<kIndex>(kOperators)>();
    for_each_operator<kIndex + 1>(body);
  }
}

std::string verbose_schema(const std::string& operator_name) {
  std::string schema;
  for_each_operator([&]<const auto & kOperator>() {
    if (kOperator.name == operator_name) schema = table::schema_of(kOperator, true);
  });
  return schema;
}

std::int64_t saved_size(std::int64_t streams) { return mhc::saved_size(static_cast<int>(streams)); }

// A copy of `value` that no compiler can compute before `dependency`.
Tensor after(const Tensor& value, const Tensor& /*dependency*/) {
  return torch::stable::clone(value);
}

void implement(Library& library) {
  library.impl("after", TORCH_BOX(&after));
  for_each_operator([&]<const auto & kOperator>() {
    library.impl(std::string(kOperator.name).c_str(), run_boxed<kOperator>);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY(hyperfuse, library) {
  for_each_operator(
      [&]<const auto & kOperator>() { library.def(table::schema_of(kOperator).c_str()); });
  library.def("after(Tensor value, Tensor dependency) -> Tensor");
  library.def("built_backends() -> str");
  library.def("active_backend(int? gpu) -> str");
  library.def("take_last_kernel() -> str");
  library.def("verbose_schema(str name) -> str");
  library.def("saved_size(int streams) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library); }

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CompositeExplicitAutograd, library) {
  library.impl("built_backends", TORCH_BOX(&built_backend_names));
  library.impl("active_backend", TORCH_BOX(&active_backend_name));
  library.impl("take_last_kernel", TORCH_BOX(&take_last_kernel));
  library.impl("verbose_schema", TORCH_BOX(&verbose_schema));
  library.impl("saved_size", TORCH_BOX(&saved_size));
}

}  // namespace hyperfuse::binding
