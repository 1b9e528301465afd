// An operator runs in the CUDA context that its caller has made current.
#include "support/backends.hpp"

#if HYPERFUSE_CUDA
#include <thread>

#include "gpu/driver.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse {
namespace {

#define HF_DRIVER(function, version) \
  gpu::driver_function<PFN_##function##_v##version>(#function, version)

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_EQ(HF_DRIVER(cuCtxGetCurrent, 4000)(&context), CUDA_SUCCESS);
  return context;
}

hstu::AttentionArgs attention_args(Tensors& t) {
  const Input q = t.normal(DType::bfloat16, {200, 2, 64});
  return {q, q, q, t.integers({0, 200}), t.like(q), 200};
}

class CudaContext : public testing::Test {
 protected:
  void SetUp() override {
    if (!is_available(Backend::cuda)) GTEST_SKIP() << "needs a GPU";
    Tensors t(nullptr, kGpu);
    t.run(hstu::attention, attention_args(t));
    expected = t.results();
  }

  void expect_to_run_in(CUcontext context) const {
    CUcontext primary = current_context();
    ASSERT_EQ(HF_DRIVER(cuCtxSetCurrent, 4000)(context), CUDA_SUCCESS);
    {
      Tensors t(nullptr, kGpu);
      t.run(hstu::attention, attention_args(t));
      EXPECT_EQ(current_context(), context);
      EXPECT_EQ(t.results(), expected);
    }
    ASSERT_EQ(HF_DRIVER(cuCtxSetCurrent, 4000)(primary), CUDA_SUCCESS);
  }

  std::vector<Values> expected;
};

TEST_F(CudaContext, TheCallersOwnStaysCurrent) {
  CUcontext own = nullptr;
  ASSERT_EQ(HF_DRIVER(cuCtxCreate, 12050)(&own, nullptr, 0, 0), CUDA_SUCCESS);
  ASSERT_EQ(HF_DRIVER(cuCtxPopCurrent, 4000)(&own), CUDA_SUCCESS);
  expect_to_run_in(own);
  EXPECT_EQ(HF_DRIVER(cuCtxDestroy, 4000)(own), CUDA_SUCCESS);
}

TEST_F(CudaContext, AGreenOneStaysCurrent) {
  CUdevResource all{};
  CUdevResource part{};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  ASSERT_EQ(HF_DRIVER(cuDeviceGetDevResource, 12040)(0, &all, CU_DEV_RESOURCE_TYPE_SM),
            CUDA_SUCCESS);
  ASSERT_EQ(HF_DRIVER(cuDevSmResourceSplitByCount, 12040)(&part, &parts, &all, nullptr, 0, 8),
            CUDA_SUCCESS);
  ASSERT_EQ(HF_DRIVER(cuDevResourceGenerateDesc, 12040)(&description, &part, 1), CUDA_SUCCESS);
  ASSERT_EQ(HF_DRIVER(cuGreenCtxCreate, 12040)(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM),
            CUDA_SUCCESS);
  ASSERT_EQ(HF_DRIVER(cuCtxFromGreenCtx, 12040)(&context, green), CUDA_SUCCESS);
  expect_to_run_in(context);
  EXPECT_EQ(HF_DRIVER(cuGreenCtxDestroy, 12040)(green), CUDA_SUCCESS);
}

TEST_F(CudaContext, AThreadThatHasNoneStillHasNone) {
  Tensors t(nullptr, kGpu);
  const hstu::AttentionArgs args = attention_args(t);
  const std::size_t bytes = workspace_bytes(args);
  Guarded workspace(bytes, kGpu);
  std::thread([&] {
    hstu::attention(args, {.workspace = workspace.address(), .workspace_bytes = bytes});
    EXPECT_EQ(current_context(), nullptr);
  }).join();
  EXPECT_EQ(t.results(), expected);
}

}  // namespace
}  // namespace hyperfuse
#endif
