// The fast back ends against the reference, between guard values and on any number of threads.
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>

#include "gpu/runtime.hpp"
#include "hyperfuse/hstu.hpp"
#include "hyperfuse/mhc.hpp"
#include "simd/machine.hpp"
#include "tensors.hpp"

namespace hyperfuse {
namespace {

using enum DType;
using Program = std::function<void(Tensors&, DType)>;

constexpr Device kGpu{DeviceKind::cuda, 0};

bool is_for_gpus(Backend backend) { return backend == Backend::cuda || backend == Backend::sm90; }

bool is_available(Backend backend) {
  if (!is_for_gpus(backend)) return backend <= simd::best_backend();
  if constexpr (kCudaBuilt) return !gpu::devices().empty() && backend <= active_backend(kGpu);
  return false;
}

std::vector<Values> results_of(const Program& program, Backend backend, DType dtype, int threads) {
  const auto pool = make_thread_pool(threads);
  Tensors tensors(pool.get(), is_for_gpus(backend) ? kGpu : Device{});
  setenv("HYPERFUSE_BACKEND", std::string(name(backend)).c_str(), 1);
  program(tensors, dtype);
  unsetenv("HYPERFUSE_BACKEND");
  return tensors.results();
}

// The Python tests hold the stated accuracy. This tells right from wrong.
void expect_close(const Values& values, const Values& wanted, DType dtype) {
  double largest = 0;
  for (const double number : wanted.numbers) largest = std::max(largest, std::fabs(number));
  const double bound = largest * (dtype == float32 ? 2e-5 : 0x1p-6);
  for (std::size_t i = 0; i < values.numbers.size(); ++i) {
    ASSERT_NEAR(values.numbers[i], wanted.numbers[i], bound) << "at element " << i;
  }
}

class Fast : public testing::TestWithParam<std::tuple<Backend, DType>> {
 protected:
  void SetUp() override {
    if (!is_available(std::get<0>(GetParam()))) GTEST_SKIP() << "this machine or build lacks it";
  }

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

INSTANTIATE_TEST_SUITE_P(, Fast,
                         testing::Combine(testing::Values(Backend::avx2, Backend::avx512,
                                                          Backend::cuda, Backend::sm90),
                                          testing::Values(bfloat16, float16, float32)));

Input read(const Output& output) {
  return {output.data, output.dtype, output.sizes, output.device};
}

struct Streams {
  std::int64_t tokens, n, d;
};

constexpr Streams kStreams[] = {{1, 4, 4100}, {11, 4, 136}, {17, 3, 1031},
                                {3, 8, 257},  {270, 2, 33}, {5, 1, 1}};

mhc::PreArgs pre_args(Tensors& t, DType dtype, Streams s) {
  const std::int64_t rows = (2 + s.n) * s.n;
  return {.x = t.normal(dtype, {s.tokens, s.n, s.d}),
          .fn = t.normal(float32, {rows, s.n * s.d}, 1 / std::sqrt(s.n * s.d)),
          .scale = t.normal(float32, {3}),
          .base = t.normal(float32, {rows}),
          .y = t.result(dtype, {s.tokens, s.d}),
          .post = t.result(float32, {s.tokens, s.n}),
          .comb = t.result(float32, {s.tokens, s.n, s.n}),
          .norm_eps = 0.1,
          .out_norm_eps = 0.1,
          .saved = t.result(float32, {s.tokens, mhc::saved_size(static_cast<int>(s.n))})};
}

mhc::PreBackwardArgs pre_backward_args(Tensors& t, const mhc::PreArgs& forward) {
  return {.forward = forward,
          .saved = read(forward.saved.value_or(Output{})),
          .grad_y = t.normal_like(forward.y),
          .grad_post = t.normal_like(forward.post),
          .grad_comb = t.normal_like(forward.comb),
          .grad_x = t.like(forward.x),
          .grad_fn = t.like(forward.fn),
          .grad_scale = t.like(forward.scale),
          .grad_base = t.like(forward.base)};
}

void run_pre(Tensors& t, DType dtype, Streams s) {
  const mhc::PreArgs forward = pre_args(t, dtype, s);
  t.run(mhc::pre, forward);
  t.run(mhc::pre_backward, pre_backward_args(t, forward));
}

void run_post_pre_shifted_with_the_norm(Tensors& t, DType dtype, Streams s) {
  mhc::PreArgs forward = pre_args(t, dtype, s);
  const mhc::PreArgs::Previous previous{t.normal_like(forward.y), t.normal_like(forward.post),
                                        t.normal_like(forward.comb), t.like(forward.x)};
  const mhc::PreArgs::Shift shift{t.normal_like(forward.post), t.like(previous.post)};
  const Input weight = t.normal(dtype, {s.d});
  forward.previous = previous;
  forward.shift = shift;
  forward.out_norm_weight = weight;
  t.run(mhc::pre, forward);
  mhc::PreBackwardArgs backward = pre_backward_args(t, forward);
  backward.grad_out_norm_weight = t.result(float32, {s.d});
  backward.grad_x_new = t.normal_like(previous.x_new);
  backward.grad_h = t.like(previous.h);
  backward.grad_previous_post = t.like(previous.post);
  backward.grad_previous_comb = t.like(previous.comb);
  backward.grad_next_gate = t.normal_like(shift.next_gate);
  backward.grad_gate = t.like(shift.gate);
  t.run(mhc::pre_backward, backward);
}

TEST_P(Fast, Pre) {
  check([](Tensors& t, DType dtype) {
    for (const Streams s : kStreams) run_pre(t, dtype, s);
  });
}

TEST_P(Fast, PostPreShiftedWithTheNorm) {
  check([](Tensors& t, DType dtype) {
    for (const Streams s : kStreams) run_post_pre_shifted_with_the_norm(t, dtype, s);
  });
}

TEST_P(Fast, EnoughTokensForOnePass) {
  if (std::get<0>(GetParam()) != Backend::sm90) GTEST_SKIP() << "only sm90 has that kernel";
  check([](Tensors& t, DType dtype) {
    run_pre(t, dtype, {1531, 4, 1032});
    run_post_pre_shifted_with_the_norm(t, dtype, {1531, 4, 1032});
  });
}

TEST_P(Fast, HeadAndCollapse) {
  check([](Tensors& t, DType dtype) {
    for (const auto [tokens, n, d] : kStreams) {
      if (d == 1) continue;  // A lone sum that cancels has no largest value to be judged by.
      const Input x = t.normal(dtype, {tokens, n, d});
      const Output saved = t.result(float32, {tokens, mhc::saved_size(static_cast<int>(n))});
      const mhc::HeadArgs head{.x = x,
                               .fn = t.normal(float32, {n, n * d}, 1 / std::sqrt(n * d)),
                               .scale = t.normal(float32, {1}),
                               .base = t.normal(float32, {n}),
                               .y = t.result(dtype, {tokens, d}),
                               .norm_eps = 0.1,
                               .saved = saved};
      t.run(mhc::head, head);
      t.run(mhc::head_backward, {head, read(saved), t.normal_like(head.y), t.like(x),
                                 t.like(head.fn), t.like(head.scale), t.like(head.base)});
      const mhc::CollapseArgs collapse{x, t.normal(float32, {tokens, n}),
                                       t.result(dtype, {tokens, d})};
      t.run(mhc::collapse, collapse);
      t.run(mhc::collapse_backward,
            {collapse, t.normal_like(collapse.y), t.like(x), t.like(collapse.gate)});
    }
  });
}

TEST_P(Fast, PostAndSinkhorn) {
  check([](Tensors& t, DType dtype) {
    for (const auto [tokens, n, d] : kStreams) {
      const Input x = t.normal(dtype, {tokens, n, d});
      const mhc::PostArgs post{t.normal(dtype, {tokens, d}), x, t.normal(float32, {tokens, n}),
                               t.normal(float32, {tokens, n, n}), t.like(x)};
      t.run(mhc::post, post);
      t.run(mhc::post_backward, {post, t.normal_like(post.x_new), t.like(post.h), t.like(x),
                                 t.like(post.post), t.like(post.comb)});
      const mhc::SinkhornArgs sinkhorn{post.comb, t.like(post.comb)};
      t.run(mhc::sinkhorn, sinkhorn);
      t.run(mhc::sinkhorn_backward, {sinkhorn, t.normal_like(sinkhorn.comb), t.like(post.comb)});
    }
  });
}

TEST_P(Fast, DistributeAndBroadcast) {
  check([](Tensors& t, DType dtype) {
    for (const auto [tokens, n, d] : kStreams) {
      const mhc::DistributeArgs fan{t.normal(dtype, {tokens, d}), t.normal(float32, {tokens, n}),
                                    t.result(float32, {tokens, n, d})};
      t.run(mhc::distribute, fan);
      t.run(mhc::distribute_backward,
            {fan, t.normal_like(fan.out), t.like(fan.h), t.like(fan.post)});
      const mhc::BroadcastArgs copies{t.normal(dtype, {2, tokens, d}), t.normal(float32, {n + 4}),
                                      t.result(dtype, {2 * (n + 4), tokens, d})};
      t.run(mhc::broadcast, copies);
      t.run(mhc::broadcast_backward,
            {copies, t.normal_like(copies.out), t.like(copies.x), t.like(copies.weights)});
    }
  });
}

// The last three rows are padding.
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
          .q_offsets = t.integers(queries)};
}

hstu::AttentionBackwardArgs after_forward(Tensors& t, const hstu::AttentionArgs& forward) {
  t.run(hstu::attention, forward);
  return {forward, t.normal_like(forward.out), t.like(forward.q), t.like(forward.k),
          t.like(forward.v)};
}

TEST_P(Fast, Attention) {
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

TEST_P(Fast, FewQueriesOnLongHistories) {
  check([](Tensors& t, DType dtype) {
    const Shape offsets{0, 2100, 2110, 2700};
    t.run(hstu::attention_backward,
          after_forward(t, attention_args(t, dtype, offsets, {0, 5, 5, 37}, 16, 16)));
  });
}

TEST_P(Fast, AttentionWithBiases) {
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

TEST_P(Fast, AttentionWithTheRelativeBiasAlone) {
  const auto program = [](Tensors& t, DType dtype) {
    hstu::AttentionArgs forward = attention_args(t, dtype, {0, 270, 301}, {0, 270, 301}, 16, 24);
    const Input by_time = t.normal(float32, {40});
    const Input by_position = t.normal(float32, {401});
    forward.relative_bias = {by_time, t.timestamps({304}), t.timestamps({304}), by_position};
    hstu::AttentionBackwardArgs backward = after_forward(t, forward);
    backward.grad_time_weights = t.like(by_time);
    backward.grad_position_weights = t.like(by_position);
    t.run(hstu::attention_backward, backward);
  };
  check(program, 2);
}

TEST_P(Fast, TimeBias) {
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
