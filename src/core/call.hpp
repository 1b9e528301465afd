// One call of an operator. The operator's `plan` checks the arguments, asks for memory and queues
// the work; nothing runs until all of that has succeeded. Subclasses say where the memory comes
// from: the caller's workspace, a framework's allocator, or nowhere when the bytes are only
// counted. So a size query cannot disagree with the call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "core/choose_kernel.hpp"
#include "core/error_slot.hpp"
#include "core/pointer.hpp"
#include "hyperfuse/context.hpp"

namespace hyperfuse {

class Call {
 public:
  using Work = std::function<void(void* stream)>;

  explicit Call(const Context& context = {}) : context_(context) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  // Must be called before any other member.
  void run_on(Device device);

  Device device() const { return device_; }
  bool on_gpu() const { return device_.kind == DeviceKind::cuda; }
  BackendLimit limit() const { return limit_; }
  // A plan must need no more scratch memory with it than without, since a size query has no
  // context.
  bool allows_tf32() const { return context_.allow_tf32; }

  // A plan that has work chooses its kernel, and then dispatches on `backend`.
  void choose(KernelChoice choice) { kernel_ = choice; }
  KernelChoice kernel() const { return kernel_; }
  Backend backend() const { return kernel_.backend; }

  // Uninitialised, and null if `count` is 0.
  OutputPtr scratch(std::int64_t count, DType dtype);

  template <class T>
  T* scratch(std::int64_t count) {
    return count == 0 ? nullptr : static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  // The `input` as a contiguous array of `dtype`, aligned for the device's kernels.
  // That is its own memory if possible, and otherwise a queued copy.
  InputPtr contiguous(const Input& input, DType dtype);

  // The same with any stride along the first axis, and any alignment.
  InputRows rows(const Input& input);

  // A queued copy of `input` in which every innermost row is aligned for the device's kernels.
  // The rows are `aligned_width` elements apart.
  InputPtr aligned_rows(const Input& input);
  std::int64_t aligned_width(const Input& input) const;

  // The memory for the argument struct's member `given`. `axes` names the sizes in a message.
  OutputPtr output(std::string_view argument, const Output& given, DType dtype,
                   std::string_view axes, const Shape& sizes);
  // The same for a member that may have any stride along its first axis, and any alignment.
  OutputRows output_rows(std::string_view argument, const Output& given, DType dtype,
                         std::string_view axes, const Shape& sizes);

  void enqueue(Work work) { queue_.push_back(std::move(work)); }
  // Runs `plan` and returns what it queues as one function, without adding it to this call's queue.
  Work plan_fallback(const std::function<void()>& plan);
  void enqueue_threaded(std::function<void(ThreadPool&)> work);
  // `target` is contiguous. On a GPU a conversion is to or from float32.
  void enqueue_copy(const Input& input, OutputPtr target, DType dtype);
  void enqueue_zeros(OutputPtr target, std::int64_t count, DType dtype);
  void enqueue_zeros(OutputRows target, std::int64_t rows, std::int64_t width, DType dtype);

  // For a kernel to report a bad value to. It is empty on the CPU.
  ErrorSink error_sink(RejectValue reject) const {
    return on_gpu() ? ErrorSink{errors().slot(device_), reject} : ErrorSink{};
  }

  // With HYPERFUSE_CHECK, waits for the bad values that only the queued kernels can find.
  void enqueue_gpu_check();

  // For queued work that takes long without using the threads.
  void check_interrupt() const { threads().check_interrupt(); }

 protected:
  virtual void* take_bytes(std::size_t bytes) = 0;
  // Whether this call, and not its caller, provides that output. If so, `own_output` returns it.
  virtual bool brings_output(const Output& /*given*/) const { return true; }
  virtual void* own_output(const Output& given, DType dtype, const Shape& sizes) = 0;
  const Context& context() const { return context_; }
  // Throws instead, if an earlier call's kernel has met a bad value.
  void run_queue(void* stream) const;

 private:
  ThreadPool& threads() const {
    return context_.threads != nullptr ? *context_.threads : default_thread_pool();
  }
  ErrorState& errors() const {
    return context_.errors != nullptr ? *context_.errors : default_error_state();
  }

  Context context_;
  Device device_;
  BackendLimit limit_;
  KernelChoice kernel_;
  std::vector<Work> queue_;
};

}  // namespace hyperfuse
