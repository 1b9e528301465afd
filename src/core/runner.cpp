#include "core/runner.hpp"

namespace hyperfuse {

std::shared_ptr<void> Results::find(const Output& member) const {
  for (const auto& [address, owner] : owners_) {
    if (address == &member) return owner;
  }
  return {};
}

void* FrameworkCall::own_output(const Output& given, DType dtype, const Shape& sizes) {
  auto [data, owner] = context().framework->allocate(device(), dtype, sizes);
  results_.add(given, std::move(owner));
  return data;
}

// An allocation costs half as much as a launch, so small requests share one.
void* FrameworkCall::take_bytes(std::size_t bytes) {
  constexpr std::size_t kCacheLine = 128;
  constexpr std::size_t kArenaBytes = std::size_t{64} << 10U;
  bytes = round_up(bytes, kCacheLine);
  const auto allocate_bytes = [&](std::size_t count) {
    const Shape sizes{static_cast<std::int64_t>(count / sizeof(float))};
    auto [data, owner] = context().framework->allocate(device(), DType::float32, sizes);
    scratch_.push_back(std::move(owner));
    return static_cast<std::byte*>(data);
  };
  if (bytes > kArenaBytes) return allocate_bytes(bytes);
  if (bytes > arena_.size()) arena_ = {allocate_bytes(kArenaBytes), kArenaBytes};
  return std::exchange(arena_, arena_.subspan(bytes)).data();
}

}  // namespace hyperfuse
