// Loops on the CPU's threads. If a body throws, one such exception reaches the caller.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "core/range.hpp"
#include "hyperfuse/threads.hpp"

namespace hyperfuse {

// Range number `part` when [0, count) is split evenly into `parts`.
Range64 nth_split(std::int64_t count, std::int64_t parts, std::int64_t part);

// Dynamic scheduling: each free thread takes the next task. Order uneven tasks longest first.
void parallel_tasks(ThreadPool& threads, std::int64_t count,
                    const std::function<void(std::int64_t)>& body);

// Static scheduling: one contiguous range a thread. `cost` estimates the values touched per index,
// so that small loops wake fewer threads.
void parallel_for(ThreadPool& threads, std::int64_t count, std::int64_t cost,
                  const std::function<void(Range64)>& body);

// Per-thread uninitialised storage, kept between calls to avoid page faults.
template <class T>
T& thread_memory() {
  thread_local const auto memory = std::make_unique_for_overwrite<T>();
  return *memory;
}

}  // namespace hyperfuse
