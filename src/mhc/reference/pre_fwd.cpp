#include <algorithm>

#include "core/sum.hpp"
#include "mhc/backends.hpp"
#include "mhc/formulas/forward.hpp"
#include "mhc/reference/tokens.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <class T>
double squares_of(const T* values, std::int64_t count) {
  return sum_of(count, [&](std::int64_t i) {
    return static_cast<double>(values[i]) * static_cast<double>(values[i]);
  });
}

template <int N, class T>
void step_token(const Step& step, std::int64_t token) {
  using Stored = Coefficient<T>;
  const std::int64_t count = N * step.width;
  const T* x = step.x.as<T>() + token * count;
  T* y = step.y.as<T>() + token * step.width;

  double sums[sums_stride(N)] = {};
  for (int row = 0; row < step.rows(); ++row) {
    const Stored* weights = step.fn.as<Stored>() + row * count;
    sums[row] =
        sum_of(count, [&](std::int64_t i) { return weights[i] * static_cast<double>(x[i]); });
  }
  sums[mix_count(N)] = squares_of(x, count);
  if (step.saved) std::ranges::copy(sums, step.saved.as<Stored>() + token * sums_stride(N));
  write_coefficients<N, Stored>(step, token, sums);

  const Logits<Stored, double> logits(step, N, sums);
  double gate[N];
  for (int i = 0; i < N; ++i) gate[i] = logits.gate(token, i);
  for (std::int64_t column = 0; column < step.width; ++column) {
    double streams[N];
    read_column(x, step.width, column, streams);
    y[column] = static_cast<T>(collapsed(gate, streams));
  }

  if (!step.norm_weight) return;
  const double factor = inverse_rms(squares_of(y, step.width), step.width, step.out_norm_eps);
  for (std::int64_t column = 0; column < step.width; ++column) {
    y[column] = static_cast<T>(
        normalised(static_cast<double>(y[column]), factor, norm_weight_at<T>(step, column)));
  }
}

}  // namespace

void run(const Step& step, Call& call) {
  enqueue_typed(step, call, [step]<int N, class T>() {
    for (std::int64_t token = 0; token < step.tokens; ++token) step_token<N, T>(step, token);
  });
}

}  // namespace hyperfuse::mhc::reference
