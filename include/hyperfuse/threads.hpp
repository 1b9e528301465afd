#pragma once

#include <functional>
#include <memory>

namespace hyperfuse {

// The threads that run operators on the CPU. Derive from it to use your own.
class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  virtual ~ThreadPool() = default;

  // How many calls can run at once, counting the caller's thread if that takes part.
  virtual int size() const = 0;

  // Calls work(0) to work(count - 1), and returns when all have. `count` is at most `size`. The
  // calls never throw or wait for each other, so they may run in any order, even on one thread.
  virtual void run(int count, const std::function<void(int)>& work) = 0;

  // Long operators call this between their tasks, from any of the threads. Throwing stops the
  // operator, which passes the exception on and leaves its outputs unfinished.
  virtual void check_interrupt() {}
};

// The caller of `run` is one of the `threads`. While the pool is busy, another caller works alone.
std::unique_ptr<ThreadPool> make_thread_pool(int threads);

// One such pool for the process, with a thread for each core that it may use, started on first use.
ThreadPool& default_thread_pool();

}  // namespace hyperfuse
