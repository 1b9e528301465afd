// Registers every operator from its argument table, and the library's queries about itself.
#include <torch/csrc/stable/ops.h>

#include <string>
#include <utility>

#include "boxed.hpp"
#include "operators.hpp"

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

using Library = torch::stable::detail::StableLibrary;

std::string verbose_schema(const std::string& operator_name) {
  std::string schema;
  for_each_operator([&]<const auto & kOperator>() {
    if (kOperator.name == operator_name) schema = table::schema_of(kOperator, true);
  });
  return schema;
}

// `gpu` is the CUDA ordinal whose current stream to wait for after a bad value, or -1. Returns how
// many have been thrown.
std::int64_t check_errors(std::int64_t gpu) {
  const Device device = gpu < 0 ? Device{} : Device{DeviceKind::cuda, static_cast<int>(gpu)};
  default_error_state().check(current_stream(device));
  return default_error_state().thrown();
}

std::int64_t query_by_name(const std::string& name, std::int64_t argument) {
  return query(name, argument);
}

// These two return a copy that no compiler can compute before their other arguments.
Tensor after(const Tensor& value, const Tensor& /*dependency*/) {
  return torch::stable::clone(value);
}

Tensor after_all(const Tensor& value, const std::vector<Tensor>& /*inputs*/,
                 const MaybeTensor& /*key*/) {
  return torch::stable::clone(value);
}

// An operator with a list serves every dispatch key, since the list may mix devices.
void implement(Library& library, bool with_lists) {
  if (!with_lists) library.impl("after", TORCH_BOX(&after));
  for_each_operator([&]<const auto & kOperator>() {
    if ((table::schema_of(kOperator).find("[]") != std::string::npos) == with_lists)
      library.impl(std::string(kOperator.name).c_str(), run_boxed<kOperator>);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY(hyperfuse, library) {
  for_each_operator(
      [&]<const auto & kOperator>() { library.def(table::schema_of(kOperator).c_str()); });
  library.def("after(Tensor value, Tensor dependency) -> Tensor");
  library.def("after_all(Tensor value, Tensor[] inputs, Tensor? key) -> Tensor");
  library.def("built_backends() -> str");
  library.def("active_backend(int? gpu) -> str");
  library.def("take_last_kernel() -> str");
  library.def("verbose_schema(str name) -> str");
  library.def("check_errors(int gpu) -> int");
  library.def("query(str name, int argument=0) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library, false); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library, false); }

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CompositeExplicitAutograd, library) {
  implement(library, true);
  library.impl("after_all", TORCH_BOX(&after_all));
  library.impl("built_backends", TORCH_BOX(&built_backend_names));
  library.impl("active_backend", TORCH_BOX(&active_backend_name));
  library.impl("take_last_kernel", TORCH_BOX(&take_last_kernel));
  library.impl("verbose_schema", TORCH_BOX(&verbose_schema));
  library.impl("check_errors", TORCH_BOX(&check_errors));
  library.impl("query", TORCH_BOX(&query_by_name));
}

}  // namespace hyperfuse::binding
