#include <algorithm>

#include "mhc/common/reference.hpp"
#include "mhc/post/formulas.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <int N, class T>
void post_token(const PostParams& params, std::int64_t token) {
  const std::int64_t first = token * N * params.width;
  const auto* post = params.post.as<Coefficient<T>>() + token * N;
  Coefficient<T> comb[N * N];
  for (int i = 0; i < N * N; ++i) comb[i] = params.comb_at<Coefficient<T>>(token, i / N, i % N);
  for (std::int64_t column = 0; column < params.width; ++column) {
    const auto h = static_cast<double>(params.h.as<T>()[token * params.width + column]);
    double streams[N];
    read_column(params.x.as<T>() + first, params.width, column, streams);
    for (int j = 0; j < N; ++j) {
      params.x_new.as<T>()[first + j * params.width + column] =
          static_cast<T>(mixed(j, post, comb, h, streams));
    }
  }
}

template <int N, class T, class Grad>
void backward_token(const PostBackwardParams& backward, std::int64_t token) {
  using Stored = Coefficient<T>;
  const PostParams& params = backward.forward;
  PostGradient<N, double> gradient;
  gradient.template load<Stored>(params, N, token);
  for (std::int64_t column = 0; column < params.width; ++column) {
    double grad_x_new[N];
    read_column(backward.grad_x_new.as<Grad>() + token * N * params.width, params.width, column,
                grad_x_new);
    for (int s = 0; s <= N; ++s) {
      const std::int64_t at = (s == 0 ? token : token * N + s - 1) * params.width + column;
      const auto source = static_cast<double>((s == 0 ? params.h : params.x).as<T>()[at]);
      (s == 0 ? backward.grad_h : backward.grad_x).as<T>()[at] =
          static_cast<T>(gradient.column(s, source, grad_x_new));
    }
  }
  for (int s = 0; s < std::min(params.weight_rows(), N + 1); ++s) {
    for (int j = 0; j < N; ++j) {
      grad_weight_at<Stored>(backward, token, s, j) =
          static_cast<Stored>(gradient.grad_weights[s][j]);
    }
  }
}

}  // namespace

void run(const PostParams& params, Call& call) {
  enqueue_typed(params, call, [params, &call]<int N, class T>() {
    for_each_token(params.tokens, call,
                   [&](std::int64_t token) { post_token<N, T>(params, token); });
  });
}

void run(const PostBackwardParams& backward, Call& call) {
  enqueue_typed(backward.forward, call, [backward, &call]<int N, class T>() {
    const auto one_token =
        backward.grad_is_wide ? backward_token<N, T, Coefficient<T>> : backward_token<N, T, T>;
    for_each_token(backward.forward.tokens, call,
                   [&](std::int64_t token) { one_token(backward, token); });
  });
}

}  // namespace hyperfuse::mhc::reference
