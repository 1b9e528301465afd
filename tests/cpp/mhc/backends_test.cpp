#include "support/backends.hpp"

#include "hyperfuse/mhc.hpp"

namespace hyperfuse {
namespace {

using enum DType;

class MhcBackends : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, MhcBackends, each_backend_and_dtype());

struct Streams {
  std::int64_t tokens, n, d;
};

constexpr Streams kStreams[] = {{1, 4, 4100}, {11, 4, 136}, {17, 3, 1031},
                                {3, 8, 257},  {270, 2, 33}, {5, 1, 1}};

// With the output norm, back ends save different things.
Output opaque(Tensors& t, std::int64_t tokens, std::int64_t n) {
  return t.opaque(float32, {tokens, mhc::saved_size(static_cast<int>(n))});
}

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
          .saved = opaque(t, s.tokens, s.n)};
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

TEST_P(MhcBackends, Pre) {
  check([](Tensors& t, DType dtype) {
    for (const Streams s : kStreams) run_pre(t, dtype, s);
  });
}

TEST_P(MhcBackends, PostPreShiftedWithTheNorm) {
  check([](Tensors& t, DType dtype) {
    for (const Streams s : kStreams) run_post_pre_shifted_with_the_norm(t, dtype, s);
  });
}

TEST_P(MhcBackends, EnoughTokensForOnePass) {
  if (std::get<0>(GetParam()) != Backend::sm90) GTEST_SKIP() << "only sm90 has that kernel";
  check([](Tensors& t, DType dtype) {
    run_pre(t, dtype, {1531, 4, 1032});
    run_post_pre_shifted_with_the_norm(t, dtype, {1531, 4, 1032});
  });
}

TEST_P(MhcBackends, HeadAndCollapse) {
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

TEST_P(MhcBackends, CollapseWithTheNormAndLogits) {
  check([](Tensors& t, DType dtype) {
    for (const auto [tokens, n, d] : kStreams) {
      if (d == 1) continue;  // Then both norms' gradients cancel.
      const Input x = t.normal(dtype, {tokens, n, d});
      const Output sums = t.result(float32, {tokens, 41});
      const mhc::LogitsArgs logits{x, t.normal(float32, {40, n * d}),
                                   t.result(float32, {tokens, 40}), 0.1, sums};
      t.run(mhc::logits, logits);
      t.run(mhc::logits_backward,
            {logits, read(sums), t.normal_like(logits.logits), t.like(x), t.like(logits.fn)});
      const Output saved = opaque(t, tokens, n);
      const mhc::CollapseArgs collapse{x,
                                       t.normal(float32, {tokens, n}),
                                       t.result(dtype, {tokens, d}),
                                       t.normal(dtype, {d}),
                                       0.1,
                                       saved};
      t.run(mhc::collapse, collapse);
      t.run(mhc::collapse_backward, {collapse, t.normal_like(collapse.y), t.like(x),
                                     t.like(collapse.gate), read(saved), t.result(float32, {d})});
    }
  });
}

TEST_P(MhcBackends, PostAndSinkhorn) {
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

TEST_P(MhcBackends, DistributeAndBroadcast) {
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

}  // namespace
}  // namespace hyperfuse
