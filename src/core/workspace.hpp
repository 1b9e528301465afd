// Each operator has one `plan` that checks its inputs and lays out its workspace. The size query
// runs it on a workspace that only counts, so the query and the call cannot disagree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse {

class Workspace {
 public:
  Workspace() = default;
  explicit Workspace(const Context& context) : context_(context) {}

  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  // The floating-point `input` as a contiguous array of `dtype`, aligned for its device's kernels.
  // That is its own memory if possible, and otherwise a copy that `prepare` will make.
  const void* dense(const Input& input, DType dtype);

  // Throws unless the caller's memory holds all that was taken, then makes the copies.
  void prepare() const;

  std::size_t bytes() const { return used_; }

 private:
  struct Copy {
    const Input* source;
    void* target;
    DType dtype;
  };

  void* take_bytes(std::size_t bytes);

  Context context_;
  std::size_t used_ = 0;
  std::vector<Copy> copies_;
};

}  // namespace hyperfuse
