// What launchers need of the CUDA runtime beyond core/device.hpp, without its headers.
#pragma once

#include "core/device.hpp"

namespace hyperfuse::gpu {

inline int multiprocessors(Device device) { return devices()[device.index].multiprocessors; }

const DeviceInfo& current_device_info();

// Throws on the `cuda` back end. So a Hopper that is capped to it refuses a launch with more
// shared memory than other GPUs have, as they would.
void expect_hopper_backend(int shared_bytes);

// A green context may own only some of the SMs.
bool has_green_context(void* stream);

}  // namespace hyperfuse::gpu
