#include "mhc/common/reference.hpp"

#include <algorithm>

#include "core/sum.hpp"
#include "mhc/logits/params.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <class T>
void forward_token(const LogitsParams& params, std::int64_t token) {
  using Stored = Coefficient<T>;
  const T* x = params.x.as<T>() + token * params.width;
  const auto dot = [&](const auto* other) {
    return sum_of(params.width, [&](std::int64_t i) {
      return static_cast<double>(x[i]) * static_cast<double>(other[i]);
    });
  };
  const double squares = dot(x);
  for (int row = 0; row < params.rows; ++row)
    params.store<Stored>(token, row, dot(params.fn.as<Stored>() + row * params.width), squares);
  params.store<Stored>(token, params.rows, squares, squares);
}

// `grad_fn` may be null.
template <class T>
void backward_token(const LogitsBackwardParams& backward, std::int64_t token, double* grad_fn) {
  using Stored = Coefficient<T>;
  const LogitsParams& params = backward.forward;
  double grad_sums[kMaxLogits + 1];
  backward.find_grad_sums<Stored>(token, grad_sums);
  for (std::int64_t i = 0; i < params.width; ++i) {
    const auto x = static_cast<double>(params.x.as<T>()[token * params.width + i]);
    double grad = grad_sums[params.rows] * x;
    for (int row = 0; row < params.rows; ++row) {
      grad += grad_sums[row] * params.fn.as<Stored>()[row * params.width + i];
      if (grad_fn != nullptr) grad_fn[row * params.width + i] += grad_sums[row] * x;
    }
    backward.grad_x.as<T>()[token * params.width + i] = static_cast<T>(grad);
  }
}

}  // namespace

void run(const LogitsParams& params, Call& call) {
  call.enqueue([params, &call](void* /*stream*/) {
    with_host_type(params.dtype, [&]<class T>() {
      for_each_token(params.tokens, call,
                     [&](std::int64_t token) { forward_token<T>(params, token); });
    });
  });
}

void run(const LogitsBackwardParams& backward, Call& call) {
  const LogitsParams& params = backward.forward;
  const std::int64_t count = backward.grad_fn ? params.rows * params.width : 0;
  auto* grad_fn = call.scratch<double>(count);
  call.enqueue([backward, count, grad_fn, &call](void* /*stream*/) {
    with_host_type(backward.forward.dtype, [&]<class T>() {
      std::fill_n(grad_fn, count, 0);
      for_each_token(backward.forward.tokens, call,
                     [&](std::int64_t token) { backward_token<T>(backward, token, grad_fn); });
      std::copy_n(grad_fn, count, backward.grad_fn.as<Coefficient<T>>());
    });
  });
}

}  // namespace hyperfuse::mhc::reference
