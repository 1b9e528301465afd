#include "core/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>

#include "core/portable.hpp"

namespace hyperfuse {
namespace {

constexpr std::int64_t kLeastCostOfShare = 16384;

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

Interval share_of(std::int64_t count, std::int64_t parts, std::int64_t part) {
  const auto start = [&](std::int64_t i) { return count / parts * i + std::min(i, count % parts); };
  return {start(part), start(part + 1)};
}

void for_each_task(ThreadPool& threads, std::int64_t count,
                   const std::function<void(std::int64_t)>& body) {
  std::atomic<std::int64_t> next = 0;
  run_together(threads, threads_for(threads, count), [&](int /*thread*/) {
    for (std::int64_t task = next++; task < count; task = next++) body(task);
  });
}

void for_each_share(ThreadPool& threads, std::int64_t count, std::int64_t cost,
                    const std::function<void(Interval)>& body) {
  const std::int64_t least = ceil_div(kLeastCostOfShare, std::max<std::int64_t>(cost, 1));
  const std::int64_t shares = threads_for(threads, count / least);
  run_together(threads, shares, [&](int share) { body(share_of(count, shares, share)); });
}

}  // namespace hyperfuse
