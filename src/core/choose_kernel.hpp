// Kernels are chosen by pure functions of the problem and of the device's BackendLimit. An
// operator with several has its own in plan/choose_kernel.hpp.
#pragma once

#include <string_view>

#include "hyperfuse/backend.hpp"

namespace hyperfuse {

// The fastest back end that a device and HYPERFUSE_BACKEND allow, and why not a faster one.
struct BackendLimit {
  Backend backend = Backend::reference;
  std::string_view reason = {};
};

BackendLimit backend_limit(Device device);

// A choice with the operator's own enum, which is all that its dispatch looks at.
template <class Kernel>
struct Chosen : KernelChoice {
  Kernel id;
};

constexpr bool is_for_gpu(Backend backend) {
  return backend == Backend::cuda || backend == Backend::sm90;
}

// For a kernel that serves every shape, and is the same on every GPU.
constexpr KernelChoice choose_general_kernel(std::string_view kernel, DType dtype,
                                             BackendLimit limit) {
  if (is_for_gpu(limit.backend)) return {Backend::cuda, kernel};
  if (dtype == DType::float64)
    return {Backend::reference, kernel, "only the reference takes float64"};
  return {limit.backend, kernel, limit.reason};
}

}  // namespace hyperfuse
