#include <algorithm>
#include <array>
#include <span>

#include "core/sum.hpp"
#include "mhc/common/reference.hpp"
#include "mhc/pre/formulas/backward.hpp"
#include "mhc/pre/params.hpp"

namespace hyperfuse::mhc::reference {
namespace {

struct Scratch {
  // For the current token.
  std::span<double> x, grad_x, y, grad_y;
  // Sums over the tokens; empty if not wanted.
  std::span<double> grad_fn, grad_norm_weight, terms;
};

template <class T>
void widen(const T* source, std::span<double> target) {
  std::transform(source, source + target.size(), target.begin(),
                 [](T value) { return static_cast<double>(value); });
}

template <class T>
void narrow(std::span<const double> source, T* target) {
  std::ranges::transform(source, target, [](double value) { return static_cast<T>(value); });
}

// Takes `grad_y` back through the output norm.
template <int N, class T>
void norm_backward(const PreBackwardParams& backward, std::int64_t token, const Scratch& scratch) {
  using Stored = Coefficient<T>;
  const PreParams& pre = backward.forward;
  const Logits<Stored, double, Stored> logits(pre, N,
                                              backward.saved.as<Stored>() + token * sums_stride(N));
  double gate[N];
  for (int i = 0; i < N; ++i) gate[i] = logits.gate(token, i);
  double squares = 0;
  double weighted = 0;
  for (std::int64_t column = 0; column < pre.width; ++column) {
    double streams[N];
    read_column(scratch.x.data(), pre.width, column, streams);
    const double y = scratch.y[column] =
        static_cast<double>(static_cast<T>(collapsed(gate, streams)));
    squares += y * y;
    weighted += y * norm_weight_at<T>(pre, column) * scratch.grad_y[column];
  }
  const NormBackward norm(pre, squares, weighted);
  for (std::int64_t column = 0; column < pre.width; ++column) {
    double& grad = scratch.grad_y[column];
    scratch.grad_norm_weight[column] += norm.grad_weight(scratch.y[column], grad);
    grad = norm.grad_y(scratch.y[column], norm_weight_at<T>(pre, column), grad);
  }
}

template <int N, class T>
void backward_token(const PreBackwardParams& backward, std::int64_t token, const Scratch& scratch) {
  using Stored = Coefficient<T>;
  const PreParams& pre = backward.forward;
  const std::int64_t count = N * pre.width;
  widen(pre.x.as<T>() + token * count, scratch.x);
  widen(backward.grad_y.as<T>() + token * pre.width, scratch.grad_y);
  if (pre.norm_weight) norm_backward<N, T>(backward, token, scratch);

  double grad_gate[N];
  for (int i = 0; i < N; ++i) {
    grad_gate[i] = sum_of(pre.width, [&](std::int64_t column) {
      return scratch.grad_y[column] * scratch.x[i * pre.width + column];
    });
  }
  std::array<double, history_size(N, kMaxSinkhornIters)> history;
  CoefficientGrads<N, double> token_grads;
  double terms[weight_terms(N)] = {};
  coefficients_backward<N, Stored>(
      backward, token, [&]() -> const double* { return grad_gate; },
      History<double>{history.data()}, token_grads, terms);
  for (int j = 0; j < weight_terms(N); ++j) scratch.terms[j] += terms[j];

  std::ranges::fill(scratch.grad_x, 0);
  if (backward.grad_x_from_later)
    widen(backward.grad_x_from_later.as<T>() + token * count, scratch.grad_x);
  for (std::int64_t k = 0; k < count; ++k) {
    scratch.grad_x[k] += token_grads.gate[k / pre.width] * scratch.grad_y[k % pre.width] +
                         token_grads.x_factor * scratch.x[k];
  }
  for (int row = 0; row < pre.rows(); ++row) {
    const double grad_dot = token_grads.dots[row];
    const Stored* weights = pre.fn.as<Stored>() + row * count;
    for (std::int64_t k = 0; k < count; ++k) scratch.grad_x[k] += grad_dot * weights[k];
    if (scratch.grad_fn.empty()) continue;
    for (std::int64_t k = 0; k < count; ++k)
      scratch.grad_fn[row * count + k] += grad_dot * scratch.x[k];
  }
  if (backward.grad_is_wide)
    return narrow(scratch.grad_x, backward.grad_x.as<Stored>() + token * count);
  narrow(scratch.grad_x, backward.grad_x.as<T>() + token * count);
}

}  // namespace

void run(const PreBackwardParams& backward, Call& call) {
  const PreParams& pre = backward.forward;
  const std::int64_t count = pre.streams * pre.width;
  const auto take = [&](std::int64_t size) { return std::span(call.scratch<double>(size), size); };
  const Scratch scratch{.x = take(count),
                        .grad_x = take(count),
                        .y = take(pre.width),
                        .grad_y = take(pre.width),
                        .grad_fn = take(backward.grad_fn ? pre.rows() * count : 0),
                        .grad_norm_weight = take(pre.norm_weight ? pre.width : 0),
                        .terms = take(weight_terms(pre.streams))};
  enqueue_typed(pre, call, [backward, scratch, &call]<int N, class T>() {
    using Stored = Coefficient<T>;
    for (const auto total : {scratch.grad_fn, scratch.grad_norm_weight, scratch.terms})
      std::ranges::fill(total, 0);
    for_each_token(backward.forward.tokens, call,
                   [&](std::int64_t token) { backward_token<N, T>(backward, token, scratch); });
    narrow(scratch.grad_fn, backward.grad_fn.as<Stored>());
    narrow(scratch.grad_norm_weight, backward.grad_norm_weight.as<Stored>());
    narrow(scratch.terms.first(backward.forward.rows()), backward.grad_base.as<Stored>());
    narrow(scratch.terms.subspan(mix_count(N), backward.forward.scales),
           backward.grad_scale.as<Stored>());
  });
}

}  // namespace hyperfuse::mhc::reference
