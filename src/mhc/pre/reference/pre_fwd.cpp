#include <algorithm>

#include "core/sum.hpp"
#include "mhc/common/reference.hpp"
#include "mhc/pre/formulas/forward.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <class T>
double squares_of(const T* values, std::int64_t count) {
  return sum_of(count, [&](std::int64_t i) {
    return static_cast<double>(values[i]) * static_cast<double>(values[i]);
  });
}

template <int N, class T>
void pre_token(const PreParams& pre, std::int64_t token) {
  using Stored = Coefficient<T>;
  const std::int64_t count = N * pre.width;
  const T* x = pre.x.as<T>() + token * count;
  T* y = pre.y.as<T>() + token * pre.width;

  double sums[sums_stride(N)] = {};
  for (int row = 0; row < pre.rows(); ++row) {
    const Stored* weights = pre.fn.as<Stored>() + row * count;
    sums[row] =
        sum_of(count, [&](std::int64_t i) { return weights[i] * static_cast<double>(x[i]); });
  }
  sums[mix_count(N)] = squares_of(x, count);
  if (pre.saved) std::ranges::copy(sums, pre.saved.as<Stored>() + token * sums_stride(N));
  write_coefficients<N, Stored>(pre, token, sums);

  const Logits<Stored, double> logits(pre, N, sums);
  double gate[N];
  for (int i = 0; i < N; ++i) gate[i] = logits.gate(token, i);
  for (std::int64_t column = 0; column < pre.width; ++column) {
    double streams[N];
    read_column(x, pre.width, column, streams);
    y[column] = static_cast<T>(collapsed(gate, streams));
  }

  if (!pre.norm_weight) return;
  const double factor = inverse_rms(squares_of(y, pre.width), pre.width, pre.out_norm_eps);
  for (std::int64_t column = 0; column < pre.width; ++column) {
    y[column] = static_cast<T>(
        normalised(static_cast<double>(y[column]), factor, norm_weight_at<T>(pre, column)));
  }
}

}  // namespace

void run(const PreParams& pre, Call& call) {
  enqueue_typed(pre, call, [pre, &call]<int N, class T>() {
    for_each_token(pre.tokens, call, [&](std::int64_t token) { pre_token<N, T>(pre, token); });
  });
}

}  // namespace hyperfuse::mhc::reference
