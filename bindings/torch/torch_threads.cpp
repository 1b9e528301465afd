#include "torch_threads.hpp"

#include <sys/syscall.h>
#include <torch/csrc/stable/ops.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>

// From Python's stable ABI. They are weak, because a C++ program may load this library too.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
__attribute__((weak)) int Py_IsInitialized();
__attribute__((weak)) void Py_DecRef(void* object);
__attribute__((weak)) int PyGILState_Ensure();
__attribute__((weak)) void PyGILState_Release(int state);
__attribute__((weak)) void* PyImport_AddModule(const char* name);
__attribute__((weak)) void* PyObject_CallMethod(void* object, const char* name, const char* format,
                                                ...);
__attribute__((weak)) void* PyObject_GetAttrString(void* object, const char* name);
__attribute__((weak)) int PyOS_InterruptOccurred();
__attribute__((weak)) void PyErr_SetInterrupt();
__attribute__((weak)) void PyErr_Clear();
}
// NOLINTEND(readability-identifier-naming)

namespace hyperfuse::binding {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};

// A program's own handler may want the call to finish. `_signal` is in C, so no handler runs here.
bool has_default_sigint_handler() {
  void* const module = PyImport_AddModule("_signal");
  void* const current = PyObject_CallMethod(module, "getsignal", "i", SIGINT);
  void* const standard = PyObject_GetAttrString(module, "default_int_handler");
  PyErr_Clear();
  Py_DecRef(current);
  Py_DecRef(standard);
  return current != nullptr && current == standard;
}

// Whether Python will raise KeyboardInterrupt in this thread as soon as it resumes.
bool has_pending_keyboard_interrupt() {
  const bool is_main_thread = syscall(SYS_gettid) == getpid();
  if (!is_main_thread || Py_IsInitialized == nullptr || Py_IsInitialized() == 0) return false;
  const int state = PyGILState_Ensure();
  const bool is_pending = has_default_sigint_handler() && PyOS_InterruptOccurred() != 0;
  if (is_pending) PyErr_SetInterrupt();  // Asking has cleared it.
  PyGILState_Release(state);
  return is_pending;
}

}  // namespace

int TorchThreads::size() const { return static_cast<int>(torch::stable::get_num_threads()); }

void TorchThreads::run(int count, const std::function<void(int)>& work) {
  torch::stable::parallel_for(0, count, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) work(static_cast<int>(i));
  });
}

void TorchThreads::check_interrupt() {
  if (!is_interrupted_ && std::this_thread::get_id() == caller_) {
    const auto now = std::chrono::steady_clock::now();
    if (!last_poll_) last_poll_ = now;
    if (now - *last_poll_ < kPollInterval) return;
    is_interrupted_ = has_pending_keyboard_interrupt();
    last_poll_ = std::chrono::steady_clock::now();
  }
  if (is_interrupted_) throw std::runtime_error("hyperfuse was interrupted by Ctrl-C");
}

}  // namespace hyperfuse::binding
