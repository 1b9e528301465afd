#include "hstu/attention/plan/choose_kernel.hpp"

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
  EXPECT_EQ(choice.reason, "the faster kernels need bfloat16, float16, or tf32 to be allowed");
}

TEST(ChooseAttentionKernel, Tf32UsesWgmmaOnlyForLargerHeads) {
  AttentionParams problem{};
  problem.dtype = DType::float32;
  problem.allows_tf32 = true;
  problem.qk_size = problem.v_size = 32;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).backend, Backend::cuda);
  problem.is_backward = true;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).backend, Backend::sm90);
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::cuda}).kernel, "attention_tf32_backward");
  problem.v_size = 256;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).kernel, "attention_backward");
}

TEST(ChooseAttentionKernel, AScaleForEachRowSlowsOnlyTheBackward) {
  AttentionParams problem{};
  problem.dtype = DType::bfloat16;
  problem.scale.stride = 1;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).kernel, "attention + short");
  problem.is_backward = true;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).kernel, "attention_dense_backward");
}

TEST(ChooseAttentionKernel, ShortSequencesHaveTheirOwnOnlyOnHopper) {
  AttentionParams problem{};
  problem.dtype = DType::bfloat16;
  problem.qk_size = problem.v_size = 40;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).longest_short, 208);
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::cuda}).longest_short, 0);
  problem.v_size = 129;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::sm90}).kernel, "attention");
}

TEST(ChooseAttentionKernel, OtherGpusHaveLargeTilesForLongSequencesWithoutABias) {
  AttentionParams problem{};
  problem.dtype = DType::bfloat16;
  problem.batch.sequences = 10;
  problem.batch.query_rows = 959;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::cuda}).kernel, "attention");
  problem.batch.query_rows = 960;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::cuda}).kernel, "attention_long");
  problem.is_backward = true;
  problem.scale.stride = 1;
  EXPECT_EQ(choose_attention_kernel(problem, {Backend::cuda}).kernel, "attention_dense_backward");
}

}  // namespace
}  // namespace hyperfuse::hstu
