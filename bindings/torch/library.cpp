// The library's questions about itself.
#include <string>

#include "hyperfuse/backend.hpp"
#include "torch_call.hpp"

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

}  // namespace

STABLE_TORCH_LIBRARY(hyperfuse, library) {
  library.def("built_backends() -> str");
  library.def("active_backend(int? gpu) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CompositeExplicitAutograd, library) {
  library.impl("built_backends", TORCH_BOX(&built_backend_names));
  library.impl("active_backend", TORCH_BOX(&active_backend_name));
}

}  // namespace hyperfuse::binding
