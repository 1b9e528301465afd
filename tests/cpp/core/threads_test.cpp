#include "hyperfuse/threads.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <latch>
#include <stdexcept>
#include <thread>

#include "core/device.hpp"
#include "core/parallel.hpp"
#include "hyperfuse/hstu.hpp"
#include "hyperfuse/mhc.hpp"
#include "support/tensors.hpp"

namespace hyperfuse {
namespace {

TEST(ThreadPool, RunsItsCallsAtOnce) {
  const auto pool = make_thread_pool(5);
  ASSERT_EQ(pool->size(), 5);
  for (int round = 0; round < 100; ++round) {
    std::latch all_here(5);
    std::atomic<unsigned> seen = 0;
    pool->run(5, [&](int index) {
      all_here.arrive_and_wait();
      seen += 1U << index;
    });
    ASSERT_EQ(seen, 31U);
  }
}

TEST(ThreadPool, ServesSeveralCallersAndItself) {
  std::atomic<int> calls = 0;
  const auto pool = make_thread_pool(3);
  const auto call_often = [&] {
    for (int round = 0; round < 200; ++round) {
      pool->run(3, [&](int /*outer*/) { pool->run(2, [&](int /*inner*/) { ++calls; }); });
    }
  };
  std::jthread other(call_often);
  call_often();
  other.join();
  EXPECT_EQ(calls, 2 * 200 * 3 * 2);
}

TEST(ThreadPool, WorksInAForkedChild) {
  const auto count_calls = [] {
    std::atomic<int> calls = 0;
    ThreadPool& pool = default_thread_pool();
    for (int round = 0; round < 50; ++round) pool.run(pool.size(), [&](int /*index*/) { ++calls; });
    return calls / pool.size();
  };
  ASSERT_EQ(count_calls(), 50);
  EXPECT_EXIT(std::_Exit(count_calls()), testing::ExitedWithCode(50), "");
}

TEST(ThreadPool, NeedsAThread) { EXPECT_THROW(make_thread_pool(0), std::invalid_argument); }

TEST(Parallel, AnExceptionReachesTheCaller) {
  const auto pool = make_thread_pool(4);
  const auto fail = [](std::int64_t /*task*/) { throw std::bad_alloc(); };
  EXPECT_THROW(parallel_tasks(*pool, 9, fail), std::bad_alloc);
  std::atomic<std::int64_t> items = 0;
  parallel_for(*pool, 1001, 1000, [&](Range64 share) { items += share.size(); });
  EXPECT_EQ(items, 1001);
}

// A caller's own, which works backwards on one thread.
struct RecordingPool final : ThreadPool {
  int most_calls = 0;

  int size() const override { return 16; }

  void run(int count, const std::function<void(int)>& work) override {
    most_calls = std::max(most_calls, count);
    while (count-- > 0) work(count);
  }
};

struct ImpatientPool final : ThreadPool {
  int checks_left = 3;

  int size() const override { return 1; }
  void run(int /*count*/, const std::function<void(int)>& work) override { work(0); }

  void check_interrupt() override {
    if (--checks_left == 0) throw std::domain_error("interrupted");
  }
};

TEST(ThreadPool, CanInterruptAnOperator) {
  ImpatientPool pool;
  Tensors t(&pool);
  const Input q = t.normal(DType::float32, {4, 9, 8});
  const hstu::AttentionArgs args{q, q, q, t.integers({0, 4}), t.like(q), 4};
  EXPECT_THROW(t.run(hstu::attention, args), std::domain_error);
  EXPECT_EQ(pool.checks_left, 0);
}

class OneItem : public testing::Test {
 protected:
  void SetUp() override {
    if (simd::best_backend() == Backend::reference) GTEST_SKIP() << "the reference has one thread";
  }

  RecordingPool pool;
  Tensors t{&pool};
};

TEST_F(OneItem, ATokenUsesTheThreads) {
  using enum DType;
  t.run(mhc::pre, {t.normal(bfloat16, {4, 4096}), t.normal(float32, {24, 16384}),
                   t.normal(float32, {3}), t.normal(float32, {24}), t.result(bfloat16, {4096}),
                   t.result(float32, {4}), t.result(float32, {4, 4})});
  EXPECT_EQ(pool.most_calls, 16);
}

TEST_F(OneItem, AQueryOnOneHeadUsesTheThreads) {
  const Input q = t.normal(DType::float32, {1, 1, 8});
  const Input k = t.normal(DType::float32, {8192, 1, 8});
  const hstu::AttentionArgs forward{.q = q,
                                    .k = k,
                                    .v = k,
                                    .seq_offsets = t.integers({0, 8192}),
                                    .out = t.like(q),
                                    .max_seq_len = 8192,
                                    .q_offsets = t.integers({0, 1})};
  t.run(hstu::attention, forward);
  EXPECT_EQ(std::exchange(pool.most_calls, 0), 16);
  t.run(hstu::attention_backward, {forward, q, t.like(q), t.like(k), t.like(k)});
  EXPECT_EQ(pool.most_calls, 16);
}

}  // namespace
}  // namespace hyperfuse
