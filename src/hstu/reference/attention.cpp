// HSTU attention in plain loops and double precision. Each result is summed on its own, so the
// backward works a pair out more than once but needs no memory.
#include <algorithm>
#include <array>

#include "core/dtype.hpp"
#include "core/sum.hpp"
#include "hstu/backends.hpp"
#include "math/functions.hpp"

namespace hyperfuse::hstu::reference {
namespace {

using Row = std::array<double, kMaxHeadSize>;

double value_at(const PairValues& values, int sequence, int head, int query, int key) {
  const std::int64_t at = values.offset(sequence, head, query, key);
  if (values.dtype == DType::boolean) return static_cast<const bool*>(values.data)[at] ? 1 : 0;
  double value = 0;
  with_host_type(values.dtype, [&]<class T>() {
    value = static_cast<double>(static_cast<const T*>(values.data)[at]);
  });
  return value;
}

template <class Body>
void for_each(const Spans& spans, Body body) {
  for (int at = spans.next(0); at != kNowhere; at = spans.next(at + 1)) body(at);
}

// One head of one sequence.
template <class T>
class Head {
 public:
  Head(const Attention& problem, const Buckets& buckets, int index, int head)
      : problem_(problem), buckets_(buckets), head_(head) {
    problem.batch.read(index, sequence_);
  }

  void write_out() const {
    for (int query = sequence_.first_query; query < sequence_.length; ++query) {
      Row out{};
      for_each(keys_of(query),
               [&](int key) { add(out, pair(query, key).weight(), v(key), problem_.v_size); });
      write(problem_.out, sequence_.query_shift + query, out, problem_.v_size);
    }
  }

  // Also adds to the relative bias's gradients, where those are not null.
  void write_gradients(double* grad_time, double* grad_position) const {
    const auto alpha = problem_.alpha.as<double>();
    for (int query = sequence_.first_query; query < sequence_.length; ++query) {
      Row grad_q{};
      score_gradients(query, [&](int key, double gradient) {
        add(grad_q, alpha * gradient, k(key), problem_.qk_size);
        if (grad_time != nullptr) grad_time[bucket(query, key)] += gradient;
        if (grad_position != nullptr)
          grad_position[problem_.relative.position_index(key - query)] += gradient;
      });
      write(problem_.grad_q, sequence_.query_shift + query, grad_q, problem_.qk_size);
    }
    for (int key = 0; key < sequence_.length; ++key) {
      Row grad_k{};
      Row grad_v{};
      for_each(queries_of(key), [&](int query) {
        const Pair met = pair(query, key);
        add(grad_k, alpha * grad_score(met, query, key), q(query), problem_.qk_size);
        add(grad_v, met.weight(), grad_out(query), problem_.v_size);
      });
      write(problem_.grad_k, sequence_.key_shift + key, grad_k, problem_.qk_size);
      write(problem_.grad_v, sequence_.key_shift + key, grad_v, problem_.v_size);
    }
  }

  // Calls body(key, the gradient of its score) for each key that the query sees.
  template <class Body>
  void score_gradients(int query, Body body) const {
    if (query < sequence_.first_query || query >= sequence_.length) return;
    for_each(keys_of(query), [&](int key) { body(key, grad_score(pair(query, key), query, key)); });
  }

 private:
  struct Pair {
    double score;
    double factor;  // scale times mask

    double weight() const { return factor * score * math::sigmoid(score); }
  };

  Pair pair(int query, int key) const {
    const auto entry = [&](const PairValues& values, double absent) {
      return values ? value_at(values, sequence_.index, head_, query, key) : absent;
    };
    return {problem_.alpha.as<double>() * dot(q(query), k(key), problem_.qk_size) +
                entry(problem_.bias, 0) + relative(query, key),
            problem_.scale.at<double>(sequence_.query_shift + query) * entry(problem_.mask, 1)};
  }

  int bucket(int query, int key) const {
    const Relative& relative = problem_.relative;
    const std::int64_t now = relative.time_of_query(sequence_, query);
    return buckets_.of(time_between(now, relative.timestamps[sequence_.key_shift + key]));
  }

  double relative(int query, int key) const {
    const Relative& relative = problem_.relative;
    const auto* time = relative.time.values.as<double>();
    const auto* position = relative.position.values.as<double>();
    return (time == nullptr ? 0 : time[bucket(query, key)]) +
           (position == nullptr ? 0 : position[relative.position_index(key - query)]);
  }

  double grad_score(const Pair& met, int query, int key) const {
    const double gate = math::sigmoid(met.score);
    return met.factor * gate * (1 + met.score * (1 - gate)) *
           dot(grad_out(query), v(key), problem_.v_size);
  }

  Spans keys_of(int query) const {
    return problem_.visibility(sequence_).keys_seen_by({query, query + 1});
  }

  Spans queries_of(int key) const {
    return problem_.visibility(sequence_)
        .queries_that_see({key, key + 1})
        .within({sequence_.first_query, sequence_.length});
  }

  const T* q(int query) const { return problem_.q.at<T>(sequence_.query_shift + query, head_); }
  const T* k(int key) const { return problem_.k.at<T>(sequence_.key_shift + key, head_); }
  const T* v(int key) const { return problem_.v.at<T>(sequence_.key_shift + key, head_); }
  const T* grad_out(int query) const {
    return problem_.grad_out.at<T>(sequence_.query_shift + query, head_);
  }

  static double dot(const T* a, const T* b, int width) {
    return sum_of(width, [&](std::int64_t i) {
      return static_cast<double>(a[i]) * static_cast<double>(b[i]);
    });
  }

  static void add(Row& sum, double factor, const T* row, int width) {
    for (int i = 0; i < width; ++i) sum[i] += factor * static_cast<double>(row[i]);
  }

  void write(Out result, int row, const Row& sum, int width) const {
    T* target = problem_.row_of<T>(result, width, row, head_);
    for (int i = 0; i < width; ++i) target[i] = static_cast<T>(sum[i]);
  }

  const Attention& problem_;
  const Buckets& buckets_;
  Sequence sequence_{};
  int head_;
};

// `row` has room for one row of the bias.
template <class T, class Bias>
void write_grad_bias(const Attention& problem, double* row) {
  const BiasGradient& grad = problem.grad_bias;
  const Buckets buckets = problem.relative.buckets();
  Bias* target = grad.values.as<Bias>();
  for (int slice = 0; slice < grad.sequences * grad.heads; ++slice) {
    for (int query = 0; query < grad.size; ++query) {
      std::fill_n(row, grad.size, 0.0);
      // A shared axis has size 1, so its loop takes every step; any other takes one.
      for (int index = slice / grad.heads; index < problem.batch.sequences;
           index += grad.sequences) {
        for (int head = slice % grad.heads; head < problem.heads; head += grad.heads) {
          Head<T>(problem, buckets, index, head)
              .score_gradients(query, [&](int key, double gradient) { row[key] += gradient; });
        }
      }
      target = std::transform(row, row + grad.size, target, [](double sum) { return Bias(sum); });
    }
  }
}

template <class Body>
void enqueue_for_heads(const Attention& problem, Call& call, Body body) {
  call.enqueue([problem, body](void* /*stream*/) {
    const Buckets buckets = problem.relative.buckets();
    with_host_type(problem.dtype, [&]<class T>() {
      for (int index = 0; index < problem.batch.sequences; ++index) {
        for (int head = 0; head < problem.heads; ++head)
          body(Head<T>(problem, buckets, index, head));
      }
    });
  });
}

// Rows in no sequence stay so.
void enqueue_zeros(const Attention& problem, Out result, std::int64_t rows, int width, Call& call) {
  call.enqueue_zeros(result, rows * problem.heads * width, problem.dtype);
}

// Null if their gradient is not wanted.
double* sums_for(const Weights& weights, Call& call) {
  const int count = weights.gradient ? weights.count : 0;
  const Out sums = call.scratch(count, DType::float64);
  call.enqueue_zeros(sums, count, DType::float64);
  return sums.as<double>();
}

void enqueue_rounding(const Weights& weights, const double* sums, Call& call) {
  if (!weights.gradient) return;
  call.enqueue([=](void* /*stream*/) {
    round_into(weights.gradient.address, weights.dtype, sums, weights.count);
  });
}

}  // namespace

void forward(const Attention& problem, Call& call) {
  enqueue_zeros(problem, problem.out, problem.batch.query_rows, problem.v_size, call);
  enqueue_for_heads(problem, call, [](const auto& head) { head.write_out(); });
}

void backward(const Attention& problem, Call& call) {
  enqueue_zeros(problem, problem.grad_q, problem.batch.query_rows, problem.qk_size, call);
  enqueue_zeros(problem, problem.grad_k, problem.batch.key_rows, problem.qk_size, call);
  enqueue_zeros(problem, problem.grad_v, problem.batch.key_rows, problem.v_size, call);
  double* grad_time = sums_for(problem.relative.time, call);
  double* grad_position = sums_for(problem.relative.position, call);
  enqueue_for_heads(problem, call,
                    [=](const auto& head) { head.write_gradients(grad_time, grad_position); });
  enqueue_rounding(problem.relative.time, grad_time, call);
  enqueue_rounding(problem.relative.position, grad_position, call);
  if (!problem.grad_bias.values) return;
  call.enqueue([problem, row = call.scratch<double>(problem.grad_bias.size)](void* /*stream*/) {
    with_host_type(problem.dtype, [&]<class T>() {
      with_host_type(problem.bias.dtype,
                     [&]<class Bias>() { write_grad_bias<T, Bias>(problem, row); });
    });
  });
}

}  // namespace hyperfuse::hstu::reference
