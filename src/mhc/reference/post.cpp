#include "mhc/backends.hpp"
#include "mhc/formulas/backward.hpp"
#include "mhc/reference/tokens.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <int N, class T>
void mix_token(const Mix& mix, std::int64_t token) {
  const std::int64_t first = token * N * mix.width;
  const auto* post = mix.post.as<Coefficient<T>>() + token * N;
  const auto* comb = mix.comb.as<Coefficient<T>>() + token * N * N;
  for (std::int64_t column = 0; column < mix.width; ++column) {
    const auto h = static_cast<double>(mix.h.as<T>()[token * mix.width + column]);
    double streams[N];
    read_column(mix.x.as<T>() + first, mix.width, column, streams);
    for (int j = 0; j < N; ++j) {
      mix.x_new.as<T>()[first + j * mix.width + column] =
          static_cast<T>(mixed(j, post, comb, h, streams));
    }
  }
}

template <int N, class T, class Grad>
void backward_token(const MixBackward& backward, std::int64_t token) {
  using Stored = Coefficient<T>;
  const Mix& mix = backward.mix;
  MixGradient<N, double> gradient;
  gradient.template load<Stored>(mix, N, token);
  for (std::int64_t column = 0; column < mix.width; ++column) {
    double grad_x_new[N];
    read_column(backward.grad_x_new.as<Grad>() + token * N * mix.width, mix.width, column,
                grad_x_new);
    for (int s = 0; s <= N; ++s) {
      const std::int64_t at = (s == 0 ? token : token * N + s - 1) * mix.width + column;
      const auto source = static_cast<double>((s == 0 ? mix.h : mix.x).as<T>()[at]);
      (s == 0 ? backward.grad_h : backward.grad_x).as<T>()[at] =
          static_cast<T>(gradient.column(s, source, grad_x_new));
    }
  }
  for (int s = 0; s <= N; ++s) {
    for (int j = 0; j < N; ++j) {
      grad_weight_at<Stored>(backward, token, s, j) =
          static_cast<Stored>(gradient.grad_weights[s][j]);
    }
  }
}

}  // namespace

void run(const Mix& mix, Call& call) {
  enqueue_typed(mix, call, [mix]<int N, class T>() {
    for (std::int64_t token = 0; token < mix.tokens; ++token) mix_token<N, T>(mix, token);
  });
}

void run(const MixBackward& backward, Call& call) {
  enqueue_typed(backward.mix, call, [backward]<int N, class T>() {
    const auto one_token =
        backward.grad_is_wide ? backward_token<N, T, Coefficient<T>> : backward_token<N, T, T>;
    for (std::int64_t token = 0; token < backward.mix.tokens; ++token) one_token(backward, token);
  });
}

}  // namespace hyperfuse::mhc::reference
