// HSTU attention in plain loops and double precision. The backward recomputes each score for every
// result that needs it, and so needs no scratch memory.
#include <algorithm>
#include <array>

#include "core/dtype.hpp"
#include "core/sum.hpp"
#include "hstu/attention/params.hpp"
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

// One head of one sequence.
template <class T>
class Head {
 public:
  Head(const AttentionParams& problem, const Buckets& buckets, const Call& call, int index,
       int head)
      : problem_(problem),
        buckets_(buckets),
        call_(call),
        head_(head),
        kv_head_(problem.kv_head_of(head)) {
    problem.batch.read(index, sequence_);
  }

  void write_out() const {
    for (int query = sequence_.first_query; query < sequence_.length; ++query) {
      Row out{};
      for_keys_of(query, [&](int key) {
        const double weight = pair(query, key).weight();
        with_row(problem_.v, problem_.pages.v, key, problem_.v_size,
                 [&](const auto* row) { add(out, weight, row, problem_.v_size); });
      });
      write(problem_.out, sequence_.q_row_offset + query, head_, out, problem_.v_size);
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
      write(problem_.grad_q, sequence_.q_row_offset + query, head_, grad_q, problem_.qk_size);
    }
    if (problem_.heads_per_kv_head.remainder(head_) == 0) write_kv_gradients();
  }

  // Writes the gradients of this head's key head, which the following heads may share.
  void write_kv_gradients() const {
    for (int key = 0; key < sequence_.length; ++key) {
      Row grad_k{};
      Row grad_v{};
      for (int head = head_; problem_.kv_head_of(head) == kv_head_; ++head) {
        Head(problem_, buckets_, call_, sequence_.index, head)
            .add_kv_gradients(key, grad_k, grad_v);
      }
      write(problem_.grad_k, sequence_.k_row_offset + key, kv_head_, grad_k, problem_.qk_size);
      write(problem_.grad_v, sequence_.k_row_offset + key, kv_head_, grad_v, problem_.v_size);
    }
  }

  // Calls body(key, the gradient of its score) for each key that the query sees.
  template <class Body>
  void score_gradients(int query, Body body) const {
    if (query < sequence_.first_query || query >= sequence_.length) return;
    for_keys_of(query, [&](int key) { body(key, grad_score(pair(query, key), query, key)); });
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
    double product = 0;
    with_row(problem_.k, problem_.pages.k, key, problem_.qk_size,
             [&](const auto* row) { product = dot(q(query), row, problem_.qk_size); });
    return {problem_.alpha.as<double>() * product +
                problem_.bias_scale.as<double>() * entry(problem_.bias, 0) + relative(query, key),
            problem_.scale.at<double>(sequence_.q_row_offset + query) * entry(problem_.mask, 1)};
  }

  int bucket(int query, int key) const {
    const RelativeBiasParams& relative = problem_.relative;
    const std::int64_t now = relative.time_of_query(sequence_, query);
    return buckets_.of(time_between(now, problem_.time_of_key(sequence_, key)));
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

  void add_kv_gradients(int key, Row& grad_k, Row& grad_v) const {
    call_.check_interrupt();
    const Visibility visibility = problem_.visibility(sequence_);
    const RangeSet queries = visibility.queries_that_see({key, key + 1})
                                 .within({sequence_.first_query, sequence_.length});
    for (int query = queries.next(sequence_.first_query); query != kNoPosition;
         query = queries.next(query + 1)) {
      if (!sees(visibility, query, key)) continue;
      const Pair pair_terms = pair(query, key);
      add(grad_k, problem_.alpha.as<double>() * grad_score(pair_terms, query, key), q(query),
          problem_.qk_size);
      add(grad_v, pair_terms.weight(), grad_out(query), problem_.v_size);
    }
  }

  void for_keys_of(int query, auto body) const {
    call_.check_interrupt();
    const Visibility visibility = problem_.visibility(sequence_);
    const RangeSet keys = visibility.keys_seen_by({query, query + 1});
    for (int key = keys.next(0); key != kNoPosition; key = keys.next(key + 1)) {
      if (sees(visibility, query, key)) body(key);
    }
  }

  bool sees(const Visibility& visibility, int query, int key) const {
    const int row = sequence_.q_row_offset + query;
    return visibility.sees(query, key) && problem_.key_ranges.next({row, row + 1}, key) == key;
  }

  // Calls body(a pointer to the key's values), which are in `rows` or in `pages`.
  void with_row(const HeadRows& rows, const Pages& pages, int key, int width, auto body) const {
    if (key >= problem_.batch.cached(sequence_))
      return body(rows.at<T>(sequence_.k_row_offset + key, kv_head_));
    Row values;
    const auto read = [&]<class E>() {
      const E* stored = pages.at<E>(problem_.batch.page_table, sequence_.index, key, kv_head_);
      for (int i = 0; i < width; ++i)
        values[i] = static_cast<double>(stored[i * pages.column_stride]) * pages.scale(kv_head_);
    };
    problem_.pages.is_fp8() ? read.template operator()<Float8>() : read.template operator()<T>();
    body(values.data());
  }

  const T* q(int query) const { return problem_.q.at<T>(sequence_.q_row_offset + query, head_); }
  const T* k(int key) const { return problem_.k.at<T>(sequence_.k_row_offset + key, kv_head_); }
  const T* v(int key) const { return problem_.v.at<T>(sequence_.k_row_offset + key, kv_head_); }
  const T* grad_out(int query) const {
    return problem_.grad_out.at<T>(sequence_.q_row_offset + query, head_);
  }

  static double dot(const T* a, const auto* b, int width) {
    return sum_of(width, [&](std::int64_t i) {
      return static_cast<double>(a[i]) * static_cast<double>(b[i]);
    });
  }

  static void add(Row& sum, double factor, const auto* row, int width) {
    for (int i = 0; i < width; ++i) sum[i] += factor * static_cast<double>(row[i]);
  }

  static void write(OutputRows result, int row, int head, const Row& sum, int width) {
    T* target = AttentionParams::row_of<T>(result, width, row, head);
    for (int i = 0; i < width; ++i) target[i] = static_cast<T>(sum[i]);
  }

  const AttentionParams& problem_;
  const Buckets& buckets_;
  const Call& call_;
  Sequence sequence_{};
  int head_, kv_head_;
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
              .score_gradients(query, [&](int key, double gradient) {
                row[key] += problem.bias_scale.as<double>() * gradient;
              });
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
void enqueue_zeros(const AttentionParams& problem, OutputRows result, std::int64_t rows,
                   std::int64_t heads, int width, Call& call) {
  call.enqueue_zeros(result, rows, heads * width, problem.dtype);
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
  enqueue_zeros(problem, problem.out, problem.batch.query_rows, problem.heads, problem.v_size,
                call);
  enqueue_for_heads(problem, call, [](const auto& head) { head.write_out(); });
}

void backward(const AttentionParams& problem, Call& call) {
  enqueue_zeros(problem, problem.grad_q, problem.batch.query_rows, problem.heads, problem.qk_size,
                call);
  enqueue_zeros(problem, problem.grad_k, problem.batch.key_rows, problem.kv_heads, problem.qk_size,
                call);
  enqueue_zeros(problem, problem.grad_v, problem.batch.key_rows, problem.kv_heads, problem.v_size,
                call);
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
