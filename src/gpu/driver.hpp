// The driver's functions are looked up rather than linked, so that the library loads without one.
#pragma once

#include <cudaTypedefs.h>

#include "gpu/error.hpp"

namespace hyperfuse::gpu {

// `version` is the one in the name of the `Function` type.
template <class Function>
Function driver_function(const char* name, unsigned version) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault, nullptr));
  if (address == nullptr) check(cudaErrorSymbolNotFound);
  return reinterpret_cast<Function>(address);
}

}  // namespace hyperfuse::gpu
