// Tensors for tests. Each has its own allocation, between guard values.
#pragma once

#include <algorithm>
#include <deque>
#include <random>
#include <vector>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "hyperfuse/context.hpp"
#include "support/guarded.hpp"

namespace hyperfuse {

struct Values {
  DType dtype;
  std::vector<double> numbers;

  friend bool operator==(const Values&, const Values&) = default;
};

// Two of these give the same inputs.
class Tensors {
 public:
  explicit Tensors(ThreadPool* threads, Device device = {}) : threads_(threads), device_(device) {}

  Input normal(DType dtype, const Shape& sizes, double deviation = 1) {
    std::vector<double> values(element_count(sizes));
    std::ranges::generate(values, [&] { return deviation * normal_(random_); });
    return input(dtype, sizes,
                 [&](void* data) { round_into(data, dtype, values.data(), std::ssize(values)); });
  }

  Input integers(const std::vector<std::int64_t>& values) {
    return input(DType::int64, {std::ssize(values)},
                 [&](void* data) { std::ranges::copy(values, static_cast<std::int64_t*>(data)); });
  }

  // Mostly rising.
  Input timestamps(const Shape& sizes) {
    std::vector<std::int64_t> times(element_count(sizes));
    std::int64_t now = 1'700'000'000;
    for (std::int64_t& time : times) time = now += std::llround(std::exp(4 * normal_(random_))) - 1;
    std::shuffle(times.begin(), times.begin() + std::ssize(times) / 8, random_);
    return {integers(times).data, DType::int64, sizes, device_};
  }

  Output result(DType dtype, const Shape& sizes) {
    Result& made = results_.emplace_back(Result{
        Guarded(element_count(sizes) * size_of(dtype), device_), dtype, element_count(sizes)});
    return {made.memory.address(), dtype, sizes, device_};
  }

  // A result that has guards, but whose values are not compared.
  Output opaque(DType dtype, const Shape& sizes) {
    Output made = result(dtype, sizes);
    results_.back().count = 0;
    return made;
  }

  Output like(const Input& input) { return result(input.dtype, input.sizes); }
  Input normal_like(const Output& output) { return normal(output.dtype, output.sizes); }

  template <class Args>
  void run(void (*function)(const Args&, const Context&), const Args& args) {
    const std::size_t bytes = workspace_bytes(args);
    Guarded workspace(bytes, device_);
    function(args, {.workspace = workspace.address(),
                    .workspace_bytes = bytes,
                    .threads = threads_,
                    .errors = errors});
    workspace.check_guards();
  }

  ErrorState* errors = nullptr;  // For the next calls.

  std::vector<Values> results() {
    std::vector<Values> all;
    for (Result& result : results_) {
      const void* data = result.memory.check_guards();
      Values& values = all.emplace_back(Values{result.dtype, std::vector<double>(result.count)});
      const auto read = [&]<class T>() {
        std::transform(static_cast<const T*>(data), static_cast<const T*>(data) + result.count,
                       values.numbers.begin(), [](T value) { return static_cast<double>(value); });
      };
      if (result.dtype == DType::int64) {
        read.operator()<std::int64_t>();
        continue;
      }
      result.dtype == DType::int32 ? read.operator()<std::int32_t>()
                                   : with_host_type(result.dtype, read);
    }
    return all;
  }

 private:
  struct Result {
    Guarded memory;
    DType dtype;
    std::int64_t count;
  };

  Input input(DType dtype, const Shape& sizes, const auto& write) {
    Guarded& memory = inputs_.emplace_back(element_count(sizes) * size_of(dtype), device_, write);
    return {memory.address(), dtype, sizes, device_};
  }

  ThreadPool* threads_;
  Device device_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<double> normal_;
  std::deque<Guarded> inputs_;
  std::deque<Result> results_;
};

}  // namespace hyperfuse
