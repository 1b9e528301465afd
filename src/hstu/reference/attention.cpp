// HSTU attention in plain loops and double precision. The backward recomputes each score for every
// result that needs it, and so needs no scratch memory.
#include <algorithm>
#include <array>

#include "core/dtype.hpp"
#include "core/sum.hpp"
#include "hstu/backends.hpp"
#include "math/functions.hpp"

namespace hyperfuse::hstu::reference {
namespace {

using Row = std::array<double, kMaxHeadSize>;

double value_at(const DenseMatrices& values, int sequence, int head, int query, int key) {
  const std::int64_t at = values.offset(sequence, head, query, key);
  if (values.dtype == DType::boolean) return static_cast<const bool*>(values.data)[at] ? 1 : 0;
  double value = 0;
  with_host_type(values.dtype, [&]<class T>() {
    value = static_cast<double>(static_cast<const T*>(values.data)[at]);
  });
  return value;
}

template <class Body>
void for_each(const RangeSet& ranges, Body body) {
  for (int at = ranges.next(0); at != kNoPosition; at = ranges.next(at + 1)) body(at);
}

// One head of one sequence.
template <class T>
class Head {
 public:
  Head(const AttentionParams& problem, const Buckets& buckets, const Call& call, int index,
       int head)
      : problem_(problem), buckets_(buckets), call_(call), head_(head) {
    problem.batch.read(index, sequence_);
  }

  void write_out() const {
    for (int query = sequence_.first_query; query < sequence_.length; ++query) {
      Row out{};
      for_each(keys_of(query),
               [&](int key) { add(out, pair(query, key).weight(), v(key), problem_.v_size); });
      write(problem_.out, sequence_.q_row_offset + query, out, problem_.v_size);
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
          grad_position[problem_.relative.position_index(sequence_, query, key)] += gradient;
      });
      write(problem_.grad_q, sequence_.q_row_offset + query, grad_q, problem_.qk_size);
    }
    for (int key = 0; key < sequence_.length; ++key) {
      Row grad_k{};
      Row grad_v{};
      for_each(queries_of(key), [&](int query) {
        const Pair pair_terms = pair(query, key);
        add(grad_k, alpha * grad_score(pair_terms, query, key), q(query), problem_.qk_size);
        add(grad_v, pair_terms.weight(), grad_out(query), problem_.v_size);
      });
      write(problem_.grad_k, sequence_.k_row_offset + key, grad_k, problem_.qk_size);
      write(problem_.grad_v, sequence_.k_row_offset + key, grad_v, problem_.v_size);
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
    const auto entry = [&](const DenseMatrices& values, double absent) {
      return values ? value_at(values, sequence_.index, head_, query, key) : absent;
    };
    return {problem_.alpha.as<double>() * dot(q(query), k(key), problem_.qk_size) +
                entry(problem_.bias, 0) + relative(query, key),
            problem_.scale.at<double>(sequence_.q_row_offset + query) * entry(problem_.mask, 1)};
  }

  int bucket(int query, int key) const {
    const RelativeBiasParams& relative = problem_.relative;
    const std::int64_t now = relative.time_of_query(sequence_, query);
    return buckets_.of(time_between(now, relative.timestamps[sequence_.k_row_offset + key]));
  }

  double relative(int query, int key) const {
    const RelativeBiasParams& relative = problem_.relative;
    const auto* time = relative.time.values.as<double>();
    const auto* position = relative.position.values.as<double>();
    return (time == nullptr ? 0 : time[bucket(query, key)]) +
           (position == nullptr ? 0 : position[relative.position_index(sequence_, query, key)]);
  }

  double grad_score(const Pair& pair_terms, int query, int key) const {
    const double gate = math::sigmoid(pair_terms.score);
    return pair_terms.factor * gate * (1 + pair_terms.score * (1 - gate)) *
           dot(grad_out(query), v(key), problem_.v_size);
  }

  RangeSet keys_of(int query) const {
    call_.check_interrupt();
    return problem_.visibility(sequence_).keys_seen_by({query, query + 1});
  }

  RangeSet queries_of(int key) const {
    call_.check_interrupt();
    return problem_.visibility(sequence_)
        .queries_that_see({key, key + 1})
        .within({sequence_.first_query, sequence_.length});
  }

  const T* q(int query) const { return problem_.q.at<T>(sequence_.q_row_offset + query, head_); }
  const T* k(int key) const { return problem_.k.at<T>(sequence_.k_row_offset + key, head_); }
  const T* v(int key) const { return problem_.v.at<T>(sequence_.k_row_offset + key, head_); }
  const T* grad_out(int query) const {
    return problem_.grad_out.at<T>(sequence_.q_row_offset + query, head_);
  }

  static double dot(const T* a, const T* b, int width) {
    return sum_of(width, [&](std::int64_t i) {
      return static_cast<double>(a[i]) * static_cast<double>(b[i]);
    });
  }

  static void add(Row& sum, double factor, const T* row, int width) {
    for (int i = 0; i < width; ++i) sum[i] += factor * static_cast<double>(row[i]);
  }

  void write(OutputRows result, int row, const Row& sum, int width) const {
    T* target = AttentionParams::row_of<T>(result, width, row, head_);
    for (int i = 0; i < width; ++i) target[i] = static_cast<T>(sum[i]);
  }

  const AttentionParams& problem_;
  const Buckets& buckets_;
  const Call& call_;
  Sequence sequence_{};
  int head_;
};

// `row` is scratch for one row of the bias.
template <class T, class Bias>
void write_grad_bias(const AttentionParams& problem, double* row, const Call& call) {
  const BiasGradient& grad = problem.grad_bias;
  const Buckets buckets = problem.relative.buckets();
  Bias* target = grad.values.as<Bias>();
  for (int matrix = 0; matrix < grad.sequences * grad.heads; ++matrix) {
    for (int query = 0; query < grad.size; ++query) {
      std::fill_n(row, grad.size, 0.0);
      // A broadcast axis has size 1, so its loop visits every index; otherwise it runs once.
      for (int index = matrix / grad.heads; index < problem.batch.sequences;
           index += grad.sequences) {
        for (int head = matrix % grad.heads; head < problem.heads; head += grad.heads) {
          Head<T>(problem, buckets, call, index, head)
              .score_gradients(query, [&](int key, double gradient) { row[key] += gradient; });
        }
      }
      target = std::transform(row, row + grad.size, target, [](double sum) { return Bias(sum); });
    }
  }
}

template <class Body>
void enqueue_for_heads(const AttentionParams& problem, Call& call, Body body) {
  call.enqueue([problem, body, &call](void* /*stream*/) {
    const Buckets buckets = problem.relative.buckets();
    with_host_type(problem.dtype, [&]<class T>() {
      for (int index = 0; index < problem.batch.sequences; ++index) {
        for (int head = 0; head < problem.heads; ++head)
          body(Head<T>(problem, buckets, call, index, head));
      }
    });
  });
}

// Rows outside every sequence stay zero.
void enqueue_zeros(const AttentionParams& problem, OutputRows result, std::int64_t rows, int width,
                   Call& call) {
  call.enqueue_zeros(result, rows, std::int64_t{problem.heads} * width, problem.dtype);
}

// Null if their gradient is not wanted.
double* sums_for(const Weights& weights, Call& call) {
  const int count = weights.gradient ? weights.count : 0;
  const OutputPtr sums = call.scratch(count, DType::float64);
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

void forward(const AttentionParams& problem, Call& call) {
  enqueue_zeros(problem, problem.out, problem.batch.query_rows, problem.v_size, call);
  enqueue_for_heads(problem, call, [](const auto& head) { head.write_out(); });
}

void backward(const AttentionParams& problem, Call& call) {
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
  call.enqueue(
      [problem, &call, row = call.scratch<double>(problem.grad_bias.size)](void* /*stream*/) {
        with_host_type(problem.dtype, [&]<class T>() {
          with_host_type(problem.bias.dtype,
                         [&]<class Bias>() { write_grad_bias<T, Bias>(problem, row, call); });
        });
      });
}

}  // namespace hyperfuse::hstu::reference
