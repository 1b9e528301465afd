#include "mhc/plan/choose_kernel.hpp"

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
  expect(choose_pre_kernel({float32, 8192, 4, 4096}, false, kHopper, true), "bfloat16 or float16");
  expect(choose_pre_kernel({bfloat16, 8192, 3, 4096}, false, kHopper, true), "4 streams");
  for (const std::int64_t width : {64, 4100, 8200}) {
    expect(choose_pre_kernel({bfloat16, 1 << 20, 4, width}, false, kHopper, true), "72 to 8192");
  }
  expect(choose_pre_kernel(model, false, kHopper, false), "no room");
  expect(choose_pre_kernel(model, false, {Backend::cuda, "not Hopper"}, true), "not Hopper");
}

}  // namespace
}  // namespace hyperfuse::mhc
