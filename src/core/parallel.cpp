#include "core/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>

#include "core/portable.hpp"

namespace hyperfuse {
namespace {

constexpr std::int64_t kMinCostPerThread = 16384;

void run_together(ThreadPool& threads, std::int64_t count, const std::function<void(int)>& work) {
  if (count == 1) return work(0);
  std::atomic_flag has_failed;
  std::exception_ptr failure;
  threads.run(static_cast<int>(count), [&](int index) {
    try {
      work(index);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

std::int64_t threads_for(const ThreadPool& threads, std::int64_t wanted) {
  return std::max<std::int64_t>(std::min<std::int64_t>(wanted, threads.size()), 1);
}

}  // namespace

Range64 nth_split(std::int64_t count, std::int64_t parts, std::int64_t part) {
  const auto start = [&](std::int64_t i) { return count / parts * i + std::min(i, count % parts); };
  return {start(part), start(part + 1)};
}

void parallel_tasks(ThreadPool& threads, std::int64_t count,
                    const std::function<void(std::int64_t)>& body) {
  std::atomic<std::int64_t> next = 0;
  run_together(threads, threads_for(threads, count), [&](int /*thread*/) {
    for (std::int64_t task = next++; task < count; task = next++) {
      threads.check_interrupt();
      body(task);
    }
  });
}

void parallel_for(ThreadPool& threads, std::int64_t count, std::int64_t cost,
                  const std::function<void(Range64)>& body) {
  const std::int64_t least = ceil_div(kMinCostPerThread, std::max<std::int64_t>(cost, 1));
  const std::int64_t splits = threads_for(threads, count / least);
  run_together(threads, splits, [&](int split) { body(nth_split(count, splits, split)); });
}

}  // namespace hyperfuse
