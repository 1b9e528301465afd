#pragma once

#include <cstddef>

#include "hyperfuse/error_state.hpp"
#include "hyperfuse/framework.hpp"
#include "hyperfuse/threads.hpp"

namespace hyperfuse {

// Where an operator runs and the scratch memory that it may use.
struct Context {
  void* stream = nullptr;  // A cudaStream_t of the tensors' device; unused on the CPU.

  // On the tensors' device, 16-byte aligned, and at least the operator's `workspace_bytes` long.
  // It needs no initial contents, and is free again once the operator has run.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;

  bool deterministic = false;  // A demand that every kernel meets anyway.
  // Lets the operators on a GPU round the inputs of their float32 products to tf32.
  bool allow_tf32 = false;

  ThreadPool* threads = nullptr;  // For the CPU; by default, `default_thread_pool()`.

  ErrorState* errors = nullptr;  // For a GPU's bad values; by default, `default_error_state()`.

  Framework* framework = nullptr;  // A whole layer needs it, in place of the workspace.
};

}  // namespace hyperfuse
