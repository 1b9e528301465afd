// What launchers need of the CUDA runtime beyond core/device.hpp, without its headers.
#pragma once

#include "core/device.hpp"

namespace hyperfuse::gpu {

inline int multiprocessors(Device device) { return devices()[device.index].multiprocessors; }

const DeviceInfo& current_device_info();

// A green context may own only some of the SMs.
bool has_green_context(void* stream);

}  // namespace hyperfuse::gpu
