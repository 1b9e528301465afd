// From a checked call to the back end that it has chosen.
#pragma once

#include <string_view>

#include "core/call.hpp"

// In an operator's namespace, declares each back end's `run(params, more..., call)` and the
// `dispatch` between them. A `run` only queues work. `cpu` serves avx2, avx512 and neon.
#define HF_DECLARE_BACKENDS(Params, ...)                                                    \
  namespace reference {                                                                     \
  void run(const Params& __VA_OPT__(, __VA_ARGS__), Call&);                                 \
  }                                                                                         \
  namespace cpu {                                                                           \
  void run(const Params& __VA_OPT__(, __VA_ARGS__), Call&);                                 \
  }                                                                                         \
  namespace sm80 {                                                                          \
  void run(const Params& __VA_OPT__(, __VA_ARGS__), Call&);                                 \
  }                                                                                         \
  template <class... More>                                                                  \
  void dispatch(const Params& params, Call& call, const More&... more) {                    \
    if (call.backend() == Backend::reference) return reference::run(params, more..., call); \
    if (!call.on_gpu()) return cpu::run(params, more..., call);                             \
    if constexpr (kCudaBuilt) sm80::run(params, more..., call);                             \
  }

namespace hyperfuse {

// For an operator whose kernels serve every shape.
void choose_and_dispatch(std::string_view kernel, const auto& params, DType dtype, Call& call,
                         const auto&... more) {
  call.choose(choose_general_kernel(kernel, dtype, call.limit()));
  dispatch(params, call, more...);
}

}  // namespace hyperfuse
