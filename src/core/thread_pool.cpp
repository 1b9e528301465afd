#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/check.hpp"
#include "hyperfuse/threads.hpp"

namespace hyperfuse {
namespace {

constexpr int kMaxThreads = 4096;

class SleepingPool final : public ThreadPool {
 public:
  explicit SleepingPool(int threads) {
    for (int helper = 1; helper < threads; ++helper) {
      helpers_.emplace_back([this](const std::stop_token& stop) {
        std::unique_lock lock(mutex_);
        while (offered_.wait(lock, stop, [this] { return unclaimed_ > 0; })) help(lock);
      });
    }
  }

  int size() const override { return static_cast<int>(helpers_.size()) + 1; }

  void run(int count, const std::function<void(int)>& work) override {
    // A forked child has no helpers, and they may have held the locks.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (getpid() == process_) lock.lock();
    if (!lock || work_ != nullptr) {
      lock = {};
      for (int i = 0; i < count; ++i) work(i);
      return;
    }
    work_ = &work;
    unclaimed_ = unfinished_ = count;
    offered_.notify_all();
    help(lock);
    finished_.wait(lock, [this] { return unfinished_ == 0; });
    work_ = nullptr;
  }

 private:
  void help(std::unique_lock<std::mutex>& lock) {
    while (unclaimed_ > 0) {
      const int index = --unclaimed_;
      lock.unlock();
      (*work_)(index);
      lock.lock();
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }

  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable_any offered_;
  std::condition_variable finished_;
  const std::function<void(int)>* work_ = nullptr;
  int unclaimed_ = 0, unfinished_ = 0;
  std::vector<std::jthread> helpers_;  // Last, so that they stop before the rest is destroyed.
};

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxThreads);
}

}  // namespace

std::unique_ptr<ThreadPool> make_thread_pool(int threads) {
  check_range("threads", threads, 1, kMaxThreads);
  return std::make_unique<SleepingPool>(threads);
}

ThreadPool& default_thread_pool() {
  // Never destroyed: other objects' destructors may still run operators.
  static ThreadPool* const pool = make_thread_pool(usable_cores()).release();
  return *pool;
}

}  // namespace hyperfuse
