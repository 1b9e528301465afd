#include "support/backends.hpp"

#include <utility>

#include "hyperfuse/hstu.hpp"

namespace hyperfuse {
namespace {

using enum DType;

class HstuBackends : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, HstuBackends, each_backend_and_dtype());

// The last three rows are padding. With `q_offsets`, a memset would hide unwritten rows of grad_k
// and grad_v, so they are left out where they are not needed.
hstu::AttentionArgs attention_args(Tensors& t, DType dtype, const Shape& offsets,
                                   const Shape& queries, std::int64_t qk_size,
                                   std::int64_t v_size) {
  const std::int64_t rows = queries.back() + 3;
  return {.q = t.normal(dtype, {rows, 2, qk_size}),
          .k = t.normal(dtype, {offsets.back() + 3, 2, qk_size}),
          .v = t.normal(dtype, {offsets.back() + 3, 2, v_size}),
          .seq_offsets = t.integers(offsets),
          .out = t.result(dtype, {rows, 2, v_size}),
          .max_seq_len = 270,
          .alpha = 1 / std::sqrt(qk_size),
          .q_offsets = queries == offsets ? std::nullopt : std::optional(t.integers(queries))};
}

hstu::AttentionBackwardArgs after_forward(Tensors& t, const hstu::AttentionArgs& forward) {
  t.run(hstu::attention, forward);
  return {forward, t.normal_like(forward.out), t.like(forward.q), t.like(forward.k),
          t.like(forward.v)};
}

TEST_P(HstuBackends, Attention) {
  check([](Tensors& t, DType dtype) {
    const Shape offsets{0, 270, 270, 271, 320};
    t.run(hstu::attention_backward,
          after_forward(t, attention_args(t, dtype, offsets, offsets, 25, 7)));
    t.run(hstu::attention_backward,
          after_forward(t, attention_args(t, dtype, {0, 65}, {0, 65}, 256, 256)));
    hstu::AttentionArgs masked = attention_args(t, dtype, offsets, offsets, 8, 33);
    masked.causal = false;
    masked.max_attn_len = 40;
    masked.contextual_seq_len = 3;
    masked.num_targets = t.integers({5, 0, 1, 20});
    t.run(hstu::attention_backward, after_forward(t, masked));
  });
}

TEST_P(HstuBackends, FewQueriesOnLongHistories) {
  check([](Tensors& t, DType dtype) {
    const Shape offsets{0, 2100, 2110, 2700};
    t.run(hstu::attention_backward,
          after_forward(t, attention_args(t, dtype, offsets, {0, 5, 5, 37}, 16, 16)));
  });
}

TEST_P(HstuBackends, AttentionWithBiases) {
  const auto program = [](Tensors& t, DType dtype) {
    hstu::AttentionArgs forward = attention_args(t, dtype, {0, 270, 301}, {0, 260, 291}, 9, 16);
    const Input bias = t.normal(dtype, {1, 2, 270, 270});
    const Input by_time = t.normal(float32, {40});
    const Input by_position = t.normal(float32, {401});
    forward.bias = bias;
    forward.mask = Input{bias.data, dtype, {2, 1, 270, 270}, bias.device, {270 * 270, 0, 1, 270}};
    forward.relative_bias = {by_time, t.timestamps({304}), std::nullopt, by_position};
    hstu::AttentionBackwardArgs backward = after_forward(t, forward);
    backward.grad_bias = t.like(bias);
    backward.grad_time_weights = t.like(by_time);
    backward.grad_position_weights = t.like(by_position);
    t.run(hstu::attention_backward, backward);
  };
  check(program, 2);
}

TEST_P(HstuBackends, AttentionWithADenseBiasAlone) {
  check([](Tensors& t, DType dtype) {
    hstu::AttentionArgs forward = attention_args(t, dtype, {0, 200, 231}, {0, 200, 231}, 16, 24);
    const Input bias = t.normal(dtype, {2, 2, 200, 200});
    forward.bias = bias;
    forward.max_seq_len = 200;
    hstu::AttentionBackwardArgs backward = after_forward(t, forward);
    backward.grad_bias = t.like(bias);
    t.run(hstu::attention_backward, backward);
  });
}

TEST_P(HstuBackends, AttentionWithTheRelativeBiasAlone) {
  const auto program = [](Tensors& t, DType dtype) {
    hstu::AttentionArgs forward = attention_args(t, dtype, {0, 270, 301}, {0, 270, 301}, 16, 24);
    const Input by_time = t.normal(float32, {40});
    const Input by_position = t.normal(float32, {401});
    forward.relative_bias = {by_time, t.timestamps({304}), t.timestamps({304}), by_position};
    forward.num_targets = t.integers({150, 1});
    hstu::AttentionBackwardArgs backward = after_forward(t, forward);
    backward.grad_time_weights = t.like(by_time);
    backward.grad_position_weights = t.like(by_position);
    t.run(hstu::attention_backward, backward);
  };
  check(program, 2);
}

TEST_P(HstuBackends, AttentionWithGroupsRangesAndOneKeyHead) {
  check([](Tensors& t, DType dtype) {
    hstu::AttentionArgs forward = attention_args(t, dtype, {0, 270, 301}, {0, 270, 301}, 16, 24);
    forward.k = t.normal(dtype, {304, 1, 16});
    forward.v = t.normal(dtype, {304, 1, 24});
    forward.num_contexts = t.integers({7, 0});
    forward.num_targets = t.integers({150, 4});
    forward.target_group_size = 3;
    const Input bounds = t.integers({0, 9, 200, 1000});
    forward.key_ranges = Input{bounds.data, int64, {304, 2, 2}, bounds.device, {0, 2, 1}};
    t.run(hstu::attention_backward, after_forward(t, forward));
  });
}

// The second call reads the pages that the first has filled.
TEST_P(HstuBackends, PagedAttention) {
  check([](Tensors& t, DType dtype) {
    const Output k_pages = t.result(dtype, {4, 16, 2, 9});
    const Output v_pages = t.result(dtype, {4, 16, 2, 16});
    Input table = t.integers({2, 0, 3, 1, -1, -1});
    table.sizes = {2, 3};
    const auto attend = [&](const Shape& offsets, const Shape& cached, const Shape& targets) {
      hstu::AttentionArgs attention = attention_args(t, dtype, offsets, offsets, 9, 16);
      attention.q_offsets = std::exchange(attention.seq_offsets, {});
      attention.num_targets = t.integers(targets);
      t.run(hstu::paged_attention, {attention, k_pages, v_pages, table, t.integers(cached)});
    };
    attend({0, 41, 57}, {0, 0}, {0, 0});
    attend({0, 77, 80}, {41, 16}, {70, 3});
  });
}

// Outputs start as NaN, so this cannot see that the bad rows are written. Python's tests do.
TEST_P(HstuBackends, UncheckedBadValuesStayInBounds) {
  const auto [backend, dtype] = GetParam();
  if (!is_for_gpu(backend)) GTEST_SKIP() << "the CPU always checks";
  for (const Shape& offsets : {Shape{0, 20, 50}, {0, 20, 54}, {-9, 20, 1 << 30}}) {
    ErrorState of_forward;
    ErrorState of_backward;
    const auto program = [&](Tensors& t, DType type) {
      hstu::AttentionArgs forward = attention_args(t, type, {0, 20, 50}, {0, 20, 50}, 9, 16);
      forward.seq_offsets = t.integers(offsets);
      forward.num_targets = t.integers({0, 31});
      // The forward's kernels report to a state of their own, so that the backward is not refused.
      t.errors = &of_forward;
      const hstu::AttentionBackwardArgs backward = after_forward(t, forward);
      t.errors = &of_backward;
      t.run(hstu::attention_backward, backward);
    };
    for (const Values& result : results_of(program, backend, dtype, 1)) {
      EXPECT_EQ(std::isnan(result.numbers.front()), offsets.back() != 50);
    }
    for (ErrorState* errors : {&of_forward, &of_backward}) {
      EXPECT_THROW(errors->check(), std::invalid_argument);
      EXPECT_NO_THROW(errors->check());
    }
    EXPECT_NO_THROW(default_error_state().check());
  }
}

TEST_P(HstuBackends, TimeBias) {
  check([](Tensors& t, DType dtype) {
    for (const auto [layers, events, repeat] : {std::array{9, 70, 1}, {2, 45, 3}, {1, 1, 2}}) {
      const hstu::TimeBiasArgs forward{
          .weights = t.normal(dtype, {30, layers}),
          .timestamps = t.timestamps({3, events}),
          .out = t.result(dtype, {layers, 3, events * repeat, events * repeat}),
          .repeat = repeat};
      t.run(hstu::time_bias, forward);
      t.run(hstu::time_bias_backward,
            {forward, t.normal_like(forward.out), t.like(forward.weights)});
      const Output buckets = t.result(int32, {3, events, events});
      t.run(hstu::time_buckets, {forward.timestamps, buckets, 29});
      t.run(hstu::sum_by_bucket, {t.normal_like(forward.out), read(buckets),
                                  t.result(float32, {layers, 30}), 30, repeat});
    }
  });
}

}  // namespace
}  // namespace hyperfuse
