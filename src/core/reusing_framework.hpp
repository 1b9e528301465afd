// For a call that repeats the same steps: freed memory serves the next request of its size, without
// another visit to the framework. That is safe on one stream.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "hyperfuse/framework.hpp"

namespace hyperfuse {

// An allocation's owner may be that of a tensor of another shape, so none may become a result.
class ReusingFramework final : public Framework {
 public:
  explicit ReusingFramework(Framework& framework) : framework_(framework) {}

  Allocation allocate(Device device, DType dtype, const Shape& sizes) override {
    const std::int64_t bytes = element_count(sizes) * size_of(dtype);
    const auto found = std::ranges::find_if(blocks_, [&](const Block& block) {
      return block.bytes == bytes && block.memory.owner.use_count() == 1;
    });
    if (found != blocks_.end()) return found->memory;
    blocks_.push_back({framework_.allocate(device, dtype, sizes), bytes});
    return blocks_.back().memory;
  }

  void linear(const Input& x, const Input& weight, const std::optional<Input>& bias,
              const Output& out) override {
    framework_.linear(x, weight, bias, out);
  }

 private:
  struct Block {
    Allocation memory;  // It is free if this is its only owner.
    std::int64_t bytes;
  };

  Framework& framework_;
  std::vector<Block> blocks_;
};

}  // namespace hyperfuse
