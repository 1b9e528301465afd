// Compares a fast back end with the reference, between guard values and on any number of threads.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>

#include "core/choose_kernel.hpp"
#include "core/device.hpp"
#include "support/tensors.hpp"

namespace hyperfuse {

using Program = std::function<void(Tensors&, DType)>;

inline constexpr Device kGpu{DeviceKind::cuda, 0};

inline bool is_available(Backend backend) {
  if (!is_for_gpu(backend)) return simd::runs_here(backend);
  if constexpr (kCudaBuilt) return !gpu::devices().empty() && backend <= active_backend(kGpu);
  return false;
}

inline std::vector<Values> results_of(const Program& program, Backend backend, DType dtype,
                                      int threads) {
  const auto pool = make_thread_pool(threads);
  Tensors tensors(pool.get(), is_for_gpu(backend) ? kGpu : Device{});
  setenv("HYPERFUSE_BACKEND", std::string(name(backend)).c_str(), 1);
  program(tensors, dtype);
  return tensors.results();
}

// The Python tests hold the stated accuracy. This tells right from wrong.
inline void expect_close(const Values& values, const Values& wanted, DType dtype) {
  double largest = 0;
  for (const double number : wanted.numbers) largest = std::max(largest, std::fabs(number));
  const double bound = largest * (dtype == DType::float32 ? 2e-5 : 0x1p-6);
  for (std::size_t i = 0; i < values.numbers.size(); ++i) {
    ASSERT_NEAR(values.numbers[i], wanted.numbers[i], bound) << "at element " << i;
  }
}

class BackendTest : public testing::TestWithParam<std::tuple<Backend, DType>> {
 protected:
  void SetUp() override {
    if (!is_available(std::get<0>(GetParam()))) GTEST_SKIP() << "this machine or build lacks it";
  }

  void TearDown() override { unsetenv("HYPERFUSE_BACKEND"); }

  // The last `loose` results may differ with the number of threads.
  static void check(const Program& program, int loose = 0) {
    const auto [backend, dtype] = GetParam();
    const auto wanted = results_of(program, Backend::reference, dtype, 1);
    const auto alone = results_of(program, backend, dtype, 1);
    const auto together = results_of(program, backend, dtype, 13);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      SCOPED_TRACE("result " + std::to_string(i));
      expect_close(together[i], wanted[i], dtype);
      EXPECT_TRUE(i + loose >= wanted.size() || alone[i] == together[i]);
    }
  }
};

inline Input read(const Output& output) {
  return {output.data, output.dtype, output.sizes, output.device};
}

inline auto each_backend_and_dtype() {
  return testing::Combine(
      testing::Values(Backend::avx2, Backend::avx512, Backend::neon, Backend::cuda, Backend::sm90),
      testing::Values(DType::bfloat16, DType::float16, DType::float32));
}

}  // namespace hyperfuse
