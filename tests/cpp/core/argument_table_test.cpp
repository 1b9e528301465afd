#include "core/argument_table.hpp"

#include <gtest/gtest.h>

#include <stdexcept>

#include "core/check.hpp"

namespace hyperfuse::table {
namespace {

struct Args {
  Input x;
  std::optional<Input> weight;
  Output y;
  double eps = 0.25;
  std::int64_t count = 3;
};

struct Params {
  int count = 0;
};

constexpr auto kOperator = make_operator<Args>(
    "norm",
    std::tuple{Tensor{"x", HF_MEMBER(x)}, optional_tensor("weight", HF_MEMBER(weight)),
               Setting{"count", HF_MEMBER(count), HF_MEMBER(count), check_between<1, 8>}.with(
                   {.symbolic = true}),
               Setting{"eps", HF_MEMBER(eps)}.with({.has_default = true})},
    std::tuple{Tensor{"y", HF_MEMBER(y)}});

TEST(ArgumentTable, GivesTheSchema) {
  EXPECT_EQ(schema_of(kOperator),
            "norm(Tensor x, Tensor? weight, SymInt count, float eps=2.5e-01) -> (Tensor)");
  EXPECT_EQ(schema_of(kOperator, true),
            "norm(Tensor x=None, Tensor? weight=None, SymInt count=3, float eps=2.5e-01) -> "
            "(Tensor y)");
}

TEST(ArgumentTable, ChecksAndLoadsTheSettings) {
  Args args{};
  Params params;
  load_settings(kOperator.arguments, args, params);
  EXPECT_EQ(params.count, 3);
  args.count = 9;
  EXPECT_THROW(load_settings(kOperator.arguments, args, params), std::invalid_argument);
}

}  // namespace
}  // namespace hyperfuse::table
