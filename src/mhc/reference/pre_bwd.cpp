#include <algorithm>
#include <array>
#include <span>

#include "core/sum.hpp"
#include "mhc/backends.hpp"
#include "mhc/formulas/backward.hpp"
#include "mhc/reference/tokens.hpp"

namespace hyperfuse::mhc::reference {
namespace {

struct Scratch {
  // One token's.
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
void norm_backward(const StepBackward& backward, std::int64_t token, const Scratch& scratch) {
  using Stored = Coefficient<T>;
  const Step& step = backward.step;
  const Logits<Stored, double, Stored> logits(step, N,
                                              backward.saved.as<Stored>() + token * sums_stride(N));
  double gate[N];
  for (int i = 0; i < N; ++i) gate[i] = logits.gate(token, i);
  double squares = 0;
  double weighted = 0;
  for (std::int64_t column = 0; column < step.width; ++column) {
    double streams[N];
    read_column(scratch.x.data(), step.width, column, streams);
    const double y = scratch.y[column] =
        static_cast<double>(static_cast<T>(collapsed(gate, streams)));
    squares += y * y;
    weighted += y * norm_weight_at<T>(step, column) * scratch.grad_y[column];
  }
  const NormBackward norm(step, squares, weighted);
  for (std::int64_t column = 0; column < step.width; ++column) {
    double& grad = scratch.grad_y[column];
    scratch.grad_norm_weight[column] += norm.grad_weight(scratch.y[column], grad);
    grad = norm.grad_y(scratch.y[column], norm_weight_at<T>(step, column), grad);
  }
}

template <int N, class T>
void backward_token(const StepBackward& backward, std::int64_t token, const Scratch& scratch) {
  using Stored = Coefficient<T>;
  const Step& step = backward.step;
  const std::int64_t count = N * step.width;
  widen(step.x.as<T>() + token * count, scratch.x);
  widen(backward.grad_y.as<T>() + token * step.width, scratch.grad_y);
  if (step.norm_weight) norm_backward<N, T>(backward, token, scratch);

  double grad_gate[N];
  for (int i = 0; i < N; ++i) {
    grad_gate[i] = sum_of(step.width, [&](std::int64_t column) {
      return scratch.grad_y[column] * scratch.x[i * step.width + column];
    });
  }
  std::array<double, history_size(N, kMaxSinkhornIters)> history;
  Adjoint<N, double> adjoint;
  double terms[weight_terms(N)] = {};
  coefficients_backward<N, Stored>(backward, token, grad_gate, History<double>{history.data()},
                                   adjoint, terms);
  for (int j = 0; j < weight_terms(N); ++j) scratch.terms[j] += terms[j];

  std::ranges::fill(scratch.grad_x, 0);
  if (backward.grad_x_from_later)
    widen(backward.grad_x_from_later.as<T>() + token * count, scratch.grad_x);
  for (std::int64_t k = 0; k < count; ++k) {
    scratch.grad_x[k] += adjoint.gate[k / step.width] * scratch.grad_y[k % step.width] +
                         adjoint.x_factor * scratch.x[k];
  }
  for (int row = 0; row < step.rows(); ++row) {
    const double grad_dot = adjoint.dots[row];
    const Stored* weights = step.fn.as<Stored>() + row * count;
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

void run(const StepBackward& backward, Call& call) {
  const Step& step = backward.step;
  const std::int64_t count = step.streams * step.width;
  const auto take = [&](std::int64_t size) { return std::span(call.scratch<double>(size), size); };
  const Scratch scratch{.x = take(count),
                        .grad_x = take(count),
                        .y = take(step.width),
                        .grad_y = take(step.width),
                        .grad_fn = take(backward.grad_fn ? step.rows() * count : 0),
                        .grad_norm_weight = take(step.norm_weight ? step.width : 0),
                        .terms = take(weight_terms(step.streams))};
  enqueue_typed(step, call, [backward, scratch]<int N, class T>() {
    using Stored = Coefficient<T>;
    for (const auto total : {scratch.grad_fn, scratch.grad_norm_weight, scratch.terms})
      std::ranges::fill(total, 0);
    for (std::int64_t token = 0; token < backward.step.tokens; ++token)
      backward_token<N, T>(backward, token, scratch);
    narrow(scratch.grad_fn, backward.grad_fn.as<Stored>());
    narrow(scratch.grad_norm_weight, backward.grad_norm_weight.as<Stored>());
    narrow(scratch.terms.first(backward.step.rows()), backward.grad_base.as<Stored>());
    narrow(scratch.terms.subspan(mix_count(N), backward.step.scales()),
           backward.grad_scale.as<Stored>());
  });
}

}  // namespace hyperfuse::mhc::reference
