#pragma once

#include <cstdint>
#include <memory>

namespace hyperfuse {

// Partial sums, [owners, parts, count], uninitialised. They are reduced in a fixed order, so totals
// do not depend on the threads.
template <class T>
class Parts {
 public:
  Parts(std::int64_t owners, std::int64_t parts, std::int64_t count)
      : parts_(parts),
        count_(count),
        values_(std::make_unique_for_overwrite<T[]>(owners * parts * count)) {}

  T* at(std::int64_t owner, std::int64_t part) const {
    return values_.get() + (owner * parts_ + part) * count_;
  }

  double total(std::int64_t owner, std::int64_t index) const {
    double sum = 0;
    for (std::int64_t part = 0; part < parts_; ++part) sum += at(owner, part)[index];
    return sum;
  }

 private:
  std::int64_t parts_, count_;
  std::unique_ptr<T[]> values_;
};

}  // namespace hyperfuse
