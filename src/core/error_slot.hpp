// How a kernel tells the host of a bad value: in host memory, which takes no copy to read.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse {

// A family gives these their meaning, and a function that throws the message.
struct BadValue {
  int kind = 0;  // 0 for none.
  std::int64_t index = 0, got = 0, limit = 0, other = 0;
  double real = 0;

  HF_HOST_DEVICE explicit operator bool() const { return kind != 0; }
};

template <class Kind>
HF_HOST_DEVICE BadValue bad(Kind kind, std::int64_t index, std::int64_t got = 0,
                            std::int64_t limit = 0, std::int64_t other = 0, double real = 0) {
  return {static_cast<int>(kind), index, got, limit, other, real};
}

using RejectValue = void (*)(const BadValue&);

struct ErrorSlot {
  enum State : std::uint8_t { kEmpty, kBeingWritten, kFull };

  int state;
  RejectValue reject;
  BadValue value;
};

// A kernel's parameter.
struct ErrorSink {
  ErrorSlot* slot = nullptr;
  RejectValue reject = nullptr;

#ifdef __CUDACC__
  // The first report stands.
  HF_DEVICE void report(const BadValue& value) const {
    if (!value || atomicCAS(&slot->state, ErrorSlot::kEmpty, ErrorSlot::kBeingWritten) != 0) return;
    slot->reject = reject;
    slot->value = value;
    __threadfence_system();
    *static_cast<volatile int*>(&slot->state) = ErrorSlot::kFull;
  }
#endif
};

}  // namespace hyperfuse
