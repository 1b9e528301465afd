// Runs operators with their scratch, and any output that is left empty, from a Framework.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "core/call.hpp"

namespace hyperfuse {

// The owners of the outputs that were allocated for an argument struct, by member.
class Results {
 public:
  void add(const Output& member, std::shared_ptr<void> owner) {
    if (owner) owners_.emplace_back(&member, std::move(owner));
  }

  // Null if the operator allocated no such output.
  std::shared_ptr<void> find(const Output& member) const;

 private:
  std::vector<std::pair<const Output*, std::shared_ptr<void>>> owners_;
};

class FrameworkCall final : public Call {
 public:
  using Call::Call;

  Results finish(void* stream) {
    run_queue(stream);
    return std::move(results_);
  }

 protected:
  void* take_bytes(std::size_t bytes) override;
  bool brings_output(const Output& given) const override { return given.sizes.empty(); }
  void* own_output(const Output& given, DType dtype, const Shape& sizes) override;

 private:
  Results results_;
  std::vector<std::shared_ptr<void>> scratch_;
  std::span<std::byte> arena_;  // What is left of it.
};

struct Runner {
  const Context& context;
  void* (*stream_of)(Device) = nullptr;           // If set, it replaces the context's stream.
  std::vector<KernelChoice>* launched = nullptr;  // If set, each operator adds its kernel.
};

// An operator that consists of others overloads this, and has no `plan`.
template <class Args>
Results run(const Args& args, const Runner& runner) {
  FrameworkCall call(runner.context);
  plan(args, call);
  Results results = call.finish(runner.stream_of != nullptr ? runner.stream_of(call.device())
                                                            : runner.context.stream);
  if (runner.launched != nullptr) runner.launched->push_back(call.kernel());
  return results;
}

}  // namespace hyperfuse
