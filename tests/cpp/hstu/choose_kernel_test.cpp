#include "hstu/plan/choose_kernel.hpp"

#include <gtest/gtest.h>

namespace hyperfuse::hstu {
namespace {

TEST(ChooseAttentionKernel, OnlySixteenBitTypesGetHoppersKernels) {
  AttentionParams problem{};
  problem.dtype = DType::float16;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).backend, Backend::sm90);
  problem.dtype = DType::float32;
  const KernelChoice choice = choose_attention_kernel(problem, {Backend::sm90});
  EXPECT_EQ(choice.backend, Backend::cuda);
  EXPECT_EQ(choice.reason, "the sm90 kernels need bfloat16 or float16");
}

TEST(ChooseAttentionKernel, AScaleForEachRowSlowsOnlyTheBackward) {
  AttentionParams problem{};
  problem.dtype = DType::bfloat16;
  problem.scale.stride = 1;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).kernel, "attention");
  problem.is_backward = true;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).kernel, "attention_dense_backward");
}

}  // namespace
}  // namespace hyperfuse::hstu
