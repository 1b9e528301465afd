#include "hyperfuse/error_state.hpp"

#include <stdexcept>
#include <string>

#include "core/device.hpp"
#include "core/error_slot.hpp"

namespace hyperfuse {

ErrorState::~ErrorState() {
  if constexpr (kCudaBuilt) {
    if (slot_ != nullptr) gpu::free_mapped(slot_);
  }
}

ErrorSlot* ErrorState::slot([[maybe_unused]] Device device) {
  if constexpr (kCudaBuilt) {
    if (slot_ == nullptr) {
      const std::scoped_lock lock(mutex_);
      const gpu::DeviceGuard guard(device);
      if (slot_ == nullptr) slot_ = new (gpu::allocate_mapped(sizeof(ErrorSlot))) ErrorSlot{};
    }
  }
  return slot_;
}

void ErrorState::check([[maybe_unused]] void* stream) {
  ErrorSlot* const slot = slot_;
  if (slot == nullptr) return;
  const std::atomic_ref state(slot->state);
  if (state != ErrorSlot::kFull) return;
  if constexpr (kCudaBuilt) {
    if (gpu::is_capturing(stream)) return;
    gpu::wait_for(stream);
  }
  const std::scoped_lock lock(mutex_);
  if (state != ErrorSlot::kFull) return;
  const ErrorSlot taken = *slot;
  ++thrown_;
  state = ErrorSlot::kEmpty;
  try {
    taken.reject(taken.value);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(
        std::string(error.what()) +
        ". An earlier call on the GPU caused this, so its result is not valid");
  }
}

ErrorState& default_error_state() {
  // Never destroyed, since CUDA may be unloaded first.
  static auto* const state = new ErrorState;
  return *state;
}

}  // namespace hyperfuse
