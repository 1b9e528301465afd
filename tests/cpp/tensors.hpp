// Tensors for tests. Each has its own allocation of just the right size, for the sanitizers' sake.
#pragma once

#include <algorithm>
#include <deque>
#include <random>
#include <vector>

#include "core/layout.hpp"
#include "core/number.hpp"
#include "hyperfuse/context.hpp"

namespace hyperfuse {

struct Values {
  DType dtype;
  std::vector<double> numbers;

  friend bool operator==(const Values&, const Values&) = default;
};

// Two of these give the same inputs.
class Tensors {
 public:
  explicit Tensors(ThreadPool* threads) : threads_(threads) {}

  Input normal(DType dtype, const Shape& sizes, double deviation = 1) {
    std::vector<double> values(element_count(sizes));
    std::ranges::generate(values, [&] { return deviation * normal_(random_); });
    void* data = allocate(dtype, sizes);
    round_into(data, dtype, values.data(), std::ssize(values));
    return {data, dtype, sizes};
  }

  Input integers(const std::vector<std::int64_t>& values) {
    void* data = allocate(DType::int64, {std::ssize(values)});
    std::ranges::copy(values, static_cast<std::int64_t*>(data));
    return {data, DType::int64, {std::ssize(values)}};
  }

  // Mostly rising.
  Input timestamps(const Shape& sizes) {
    std::vector<std::int64_t> times(element_count(sizes));
    std::int64_t now = 1'700'000'000;
    for (std::int64_t& time : times) time = now += std::llround(std::exp(4 * normal_(random_))) - 1;
    std::shuffle(times.begin(), times.begin() + std::ssize(times) / 8, random_);
    return {integers(times).data, DType::int64, sizes};
  }

  Output result(DType dtype, const Shape& sizes) {
    return results_.emplace_back(Output{allocate(dtype, sizes), dtype, sizes});
  }

  Output like(const Input& input) { return result(input.dtype, input.sizes); }
  Input normal_like(const Output& output) { return normal(output.dtype, output.sizes); }

  template <class Args>
  void run(void (*function)(const Args&, const Context&), const Args& args) {
    std::vector<std::byte> workspace(workspace_bytes(args));
    function(
        args,
        {.workspace = workspace.data(), .workspace_bytes = workspace.size(), .threads = threads_});
  }

  std::vector<Values> results() const {
    std::vector<Values> all;
    for (const Output& result : results_) {
      with_host_type(result.dtype, [&]<class T>() {
        Values& values = all.emplace_back(Values{result.dtype, {}});
        for (std::int64_t i = 0; i < element_count(result.sizes); ++i) {
          values.numbers.push_back(static_cast<double>(static_cast<const T*>(result.data)[i]));
        }
      });
    }
    return all;
  }

 private:
  // Full of NaN.
  void* allocate(DType dtype, const Shape& sizes) {
    return memory_.emplace_back(element_count(sizes) * size_of(dtype), std::byte{0xFF}).data();
  }

  ThreadPool* threads_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<double> normal_;
  std::deque<std::vector<std::byte>> memory_;
  std::vector<Output> results_;
};

}  // namespace hyperfuse
