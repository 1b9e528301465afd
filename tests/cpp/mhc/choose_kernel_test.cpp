#include "mhc/pre/plan/choose_kernel.hpp"

#include <gtest/gtest.h>

namespace hyperfuse::mhc {
namespace {

using enum DType;

constexpr BackendLimit kHopper{Backend::sm90};

TEST(ChoosePreKernel, ModelsGetTheOnePassKernelOnHopper) {
  for (const std::int64_t width : {4096, 5120, 7168}) {
    const KernelChoice choice = choose_pre_kernel({bfloat16, 8192, 4, width}, true, kHopper, true);
    EXPECT_EQ(choice.backend, Backend::sm90);
    EXPECT_EQ(choice.kernel, "post_pre_one_pass");
    EXPECT_EQ(choice.reason, "");
  }
}

TEST(ChoosePreKernel, FewTokensNeedNoReason) {
  const KernelChoice choice = choose_pre_kernel({bfloat16, 16, 4, 4096}, false, kHopper, true);
  EXPECT_EQ(choice.kernel, "pre_two_pass");
  EXPECT_EQ(choice.reason, "");
}

TEST(ChoosePreKernel, SaysWhatRulesOutTheOnePassKernel) {
  const auto expect = [](const KernelChoice& choice, std::string_view words) {
    EXPECT_EQ(choice.backend, Backend::cuda);
    EXPECT_NE(choice.reason.find(words), std::string_view::npos) << choice.reason;
  };
  const ProblemShape model{bfloat16, 8192, 4, 4096};
  expect(choose_pre_kernel({float32, 8192, 4, 5120}, false, kHopper, true), "4096 in float32");
  expect(choose_pre_kernel({bfloat16, 8192, 3, 4096}, false, kHopper, true), "4 streams");
  for (const std::int64_t width : {64, 4100, 8200}) {
    expect(choose_pre_kernel({bfloat16, 1 << 20, 4, width}, false, kHopper, true), "72 to 8192");
  }
  expect(choose_pre_kernel(model, false, kHopper, false), "no room");
  expect(choose_pre_kernel(model, false, {Backend::cuda, "not Hopper"}, true), "not Hopper");
}

TEST(ChoosePreBackwardKernel, FallsBackWithAReason) {
  const auto expect = [](const ProblemShape& shape, BackendLimit limit, std::string_view kernel,
                         std::string_view words) {
    const KernelChoice choice = choose_pre_backward_kernel({shape}, limit);
    EXPECT_EQ(choice.kernel, kernel);
    EXPECT_EQ(choice.reason.empty(), words.empty());
    EXPECT_NE(choice.reason.find(words), std::string_view::npos) << choice.reason;
  };
  expect({bfloat16, 5, 4, 8192}, kHopper, "pre_backward_one_pass", "");
  expect({bfloat16, 5, 4, 8192}, {Backend::cuda, "not Hopper"}, "pre_backward_fused", "not Hopper");
  expect({bfloat16, 5, 4, 8200}, kHopper, "pre_backward_fused", "up to 8192");
  expect({float16, 5, 8, 4096}, kHopper, "pre_backward_fused", "4 streams");
  expect({float32, 5, 4, 4096}, kHopper, "pre_backward_fused", "16-bit");
  expect({float32, 5, 5, 4096}, kHopper, "pre_backward", "at most 4 streams");
  expect({bfloat16, 5, 4, 4100}, kHopper, "pre_backward", "a multiple of 8");
}

}  // namespace
}  // namespace hyperfuse::mhc
