#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

enum class Backend : std::uint8_t { reference, cuda, sm90, avx2, avx512, neon };

std::string_view name(Backend backend);

// The back ends compiled into this library.
std::vector<Backend> built_backends();

// The best back end for `device` that HYPERFUSE_BACKEND allows. An operator takes the next best
// for a shape or type that this one does not serve.
Backend active_backend(Device device);

// What `choose_kernel(args)` returns for any operator. The texts are for people, and may change.
struct KernelChoice {
  Backend backend = Backend::reference;
  std::string_view kernel = "none";  // "none" if the call has no work.
  std::string_view reason = {};      // Why not a faster one; empty if there is none.
};

}  // namespace hyperfuse
