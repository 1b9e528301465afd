// Loops on the CPU's threads. If a body throws, one such exception reaches the caller.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "hyperfuse/threads.hpp"

namespace hyperfuse {

// From `begin` up to, and without, `end`.
struct Interval {
  std::int64_t begin, end;

  std::int64_t size() const { return end - begin; }
};

// One of `parts` consecutive intervals, as even as can be, that make up 0 to `count`.
Interval share_of(std::int64_t count, std::int64_t parts, std::int64_t part);

// Hands out the tasks in order to whichever thread is free. For uneven work, longest first.
void for_each_task(ThreadPool& threads, std::int64_t count,
                   const std::function<void(std::int64_t)>& body);

// Gives each thread one run of the items. `cost` is about how many values an item touches; work too
// small to repay waking a thread gets fewer of them.
void for_each_share(ThreadPool& threads, std::int64_t count, std::int64_t cost,
                    const std::function<void(Interval)>& body);

// This thread's own T, uninitialised. It is kept, or every call would fault its pages in again.
template <class T>
T& thread_memory() {
  thread_local const auto memory = std::make_unique_for_overwrite<T>();
  return *memory;
}

}  // namespace hyperfuse
