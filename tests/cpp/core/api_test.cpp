// The public C++ interface, with no PyTorch.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <stdexcept>
#include <string>

#include "hyperfuse/hstu.hpp"
#include "hyperfuse/mhc.hpp"

namespace hyperfuse {
namespace {

template <class Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "no error";
}

TEST(Pre, ZeroWeightsGiveEvenCoefficients) {
  const std::array x{1.0F, 2.0F, 3.0F, 5.0F};
  const std::array<float, 32> zeros{};
  std::array<float, 2> y{};
  std::array<float, 2> post{};
  std::array<float, 4> comb{};
  mhc::pre({.x = {.data = x.data(), .sizes = {2, 2}},
            .fn = {.data = zeros.data(), .sizes = {8, 4}},
            .scale = {.data = zeros.data(), .sizes = {3}},
            .base = {.data = zeros.data(), .sizes = {8}},
            .y = {.data = y.data(), .sizes = {2}},
            .post = {.data = post.data(), .sizes = {2}},
            .comb = {.data = comb.data(), .sizes = {2, 2}},
            .eps = 0},
           {});
  EXPECT_EQ(y, (std::array{2.0F, 3.5F}));
  EXPECT_EQ(post, (std::array{1.0F, 1.0F}));
  EXPECT_EQ(comb, (std::array{0.5F, 0.5F, 0.5F, 0.5F}));
}

struct Post : testing::Test {
  std::array<float, 1> h{10};
  std::array<float, 2> x{1, 2};
  std::array<float, 2> post{1, 0};
  std::array<float, 4> comb{1, 2, 3, 4};
  std::array<float, 2> x_new{-1, -1};
  mhc::PostArgs args{.h = {.data = h.data(), .sizes = {1}},
                     .x = {.data = x.data(), .sizes = {2, 1}},
                     .post = {.data = post.data(), .sizes = {2}},
                     .comb = {.data = comb.data(), .sizes = {2, 2}},
                     .x_new = {.data = x_new.data(), .sizes = {2, 1}}};

  std::string error() const {
    return error_of([&] { mhc::post(args, {}); });
  }
};

TEST_F(Post, ContiguousInputsNeedNoWorkspace) {
  EXPECT_EQ(mhc::workspace_bytes(args), 0U);
  mhc::post(args, {});
  EXPECT_EQ(x_new, (std::array{17.0F, 10.0F}));
}

TEST_F(Post, AViewIsCopiedWithinTheStatedWorkspace) {
  args.comb.strides = {1, 2};
  alignas(16) std::array<float, 5> memory{0, 0, 0, 0, -7};
  ASSERT_EQ(mhc::workspace_bytes(args), 16U);
  mhc::post(args, {.workspace = memory.data(), .workspace_bytes = 16});
  EXPECT_EQ(x_new, (std::array{15.0F, 11.0F}));
  EXPECT_EQ(memory.back(), -7);
}

TEST_F(Post, ASmallWorkspaceIsRefusedBeforeAnythingIsWritten) {
  args.comb.strides = {1, 2};
  EXPECT_EQ(error(), "workspace: expected at least 16 bytes, got 0");
  EXPECT_EQ(x_new, (std::array{-1.0F, -1.0F}));
}

TEST_F(Post, OutputsAreChecked) {
  args.x_new.strides = {2, 1};
  EXPECT_EQ(error(), "x_new: expected a contiguous output, got strides [2, 1]");
  args.x_new.sizes = {1, 2};
  EXPECT_EQ(error(), "x_new: expected shape [..., n, d] = [2, 1], got [1, 2]");
  args.x_new.dtype = DType::float16;
  EXPECT_EQ(error(), "x_new: expected dtype float32, got float16");
}

TEST_F(Post, MalformedViewsAreRefused) {
  args.h.data = nullptr;
  EXPECT_EQ(error(), "h: expected data for shape [1], got a null pointer");
  args.x.strides.resize(1, 1);
  EXPECT_EQ(error(), "x: expected a stride for each of the sizes [2, 1], got strides [1]");
  args.x.sizes = {-2, 1};
  EXPECT_EQ(error(), "x: expected sizes of at least 0, got [-2, 1]");
}

TEST(Attention, OneSequenceAndAPaddingRow) {
  const std::array values{1.0, 2.0, 9.0};
  const std::array offsets{0, 2};
  std::array out{-1.0, -1.0, -1.0};
  const Input rows{.data = values.data(), .dtype = DType::float64, .sizes = {3, 1, 1}};
  hstu::attention({.q = rows,
                   .k = rows,
                   .v = rows,
                   .seq_offsets = {.data = offsets.data(), .dtype = DType::int32, .sizes = {2}},
                   .out = {.data = out.data(), .dtype = DType::float64, .sizes = {3, 1, 1}},
                   .max_seq_len = 2},
                  {});
  const auto silu = [](double s) { return s / (1 + std::exp(-s)); };
  EXPECT_DOUBLE_EQ(out[0], silu(1) / 2);
  EXPECT_DOUBLE_EQ(out[1], (silu(2) + 2 * silu(4)) / 2);
  EXPECT_EQ(out[2], 0);
}

}  // namespace
}  // namespace hyperfuse
