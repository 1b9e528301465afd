// mHC in plain loops and double precision.
#include <type_traits>

#include "core/number.hpp"
#include "core/sum.hpp"
#include "mhc/backends.hpp"
#include "mhc/formulas.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <class T>
using Coefficient = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <int N, class T>
void read_column(const T* token, std::int64_t width, std::int64_t column, double (&values)[N]) {
  for (int i = 0; i < N; ++i) values[i] = static_cast<double>(token[i * width + column]);
}

template <int N, class T>
void step_token(const Step<T, Coefficient<T>>& step, std::int64_t token) {
  constexpr int kMixes = mix_count(N);
  const std::int64_t count = N * step.width;
  const T* x = step.x + token * count;

  double sums[kMixes + 1] = {};
  for (int row = 0; row < kMixes; ++row) {
    sums[row] = sum_of(count, [&, weights = step.fn + row * count](std::int64_t i) {
      return weights[i] * static_cast<double>(x[i]);
    });
  }
  sums[kMixes] = sum_of(
      count, [&](std::int64_t i) { return static_cast<double>(x[i]) * static_cast<double>(x[i]); });
  write_coefficients<N>(step, token, sums);

  const double factor = inverse_rms(sums[kMixes], count, step.settings.norm_eps);
  double gate[N];
  for (int i = 0; i < N; ++i) {
    gate[i] =
        gate_of(logit<double>(sums[i], factor, step.scale[0], step.base[i]), step.settings.eps);
  }
  for (std::int64_t column = 0; column < step.width; ++column) {
    double streams[N];
    read_column(x, step.width, column, streams);
    step.y[token * step.width + column] = static_cast<T>(collapsed(gate, streams));
  }
}

template <int N, class T>
void mix_token(const Mix<T, Coefficient<T>>& mix, std::int64_t token) {
  const std::int64_t first = token * N * mix.width;
  for (std::int64_t column = 0; column < mix.width; ++column) {
    const auto h = static_cast<double>(mix.h[token * mix.width + column]);
    double streams[N];
    read_column(mix.x + first, mix.width, column, streams);
    for (int j = 0; j < N; ++j) {
      mix.x_new[first + j * mix.width + column] =
          static_cast<T>(mixed(j, mix.post + token * N, mix.comb + token * N * N, h, streams));
    }
  }
}

}  // namespace

void step(const Step<>& step) {
  with_host_type(step.dtype, [&]<class T>() {
    with_streams(step.streams, [&]<int N>() {
      const auto typed = step.as<T, Coefficient<T>, double>();
      for (std::int64_t token = 0; token < step.tokens; ++token) step_token<N>(typed, token);
    });
  });
}

void mix(const Mix<>& mix) {
  with_host_type(mix.dtype, [&]<class T>() {
    with_streams(mix.streams, [&]<int N>() {
      const auto typed = mix.as<T, Coefficient<T>>();
      for (std::int64_t token = 0; token < mix.tokens; ++token) mix_token<N>(typed, token);
    });
  });
}

}  // namespace hyperfuse::mhc::reference
