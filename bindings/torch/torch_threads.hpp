// PyTorch's threads for one call, which Ctrl-C can stop.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "hyperfuse/threads.hpp"

namespace hyperfuse::binding {

class TorchThreads final : public ThreadPool {
 public:
  int size() const override;
  void run(int count, const std::function<void(int)>& work) override;

  // Now and then asks Python about Ctrl-C, and from then on throws in every thread.
  void check_interrupt() override;

 private:
  std::thread::id caller_ = std::this_thread::get_id();
  std::optional<std::chrono::steady_clock::time_point> last_poll_;
  std::atomic<bool> is_interrupted_ = false;
};

}  // namespace hyperfuse::binding
