// x sigmoid(layer_norm(x)), and its backward.
#include "hstu/norm/sm80/norm.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kMaxTeam<T>)
    swish_norm_kernel(const __grid_constant__ SwishNormParams params, const Teams teams) {
  using Threads = Team<kThreadRuns<T>, kIsWhole>;
  Threads team(params.norm, teams);
  ptx::pdl_wait_and_trigger();
  typename Threads::Values weight;
  typename Threads::Values bias;
  team.load_weights(weight, params.norm.weight, 1);
  team.load_weights(bias, params.norm.bias, 0);
  const auto read = [&](std::int64_t row) { return team.template load<T>(params.x, row, 0); };
  team.for_rows(read, [&](std::int64_t row, const auto& x) {
    typename Threads::Values standard;
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) standard[i] = x[i];
    team.standardise(standard, row);
    team.template store<T>(params.result, row, 0, [&](int i) {
      return x[i] * math::sigmoid(fmaf(standard[i], weight[i], bias[i]));
    });
  });
}

// It keeps four vectors of weights and sums, so a thread takes one run.
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kMaxTeam<float>)
    swish_norm_backward_kernel(const __grid_constant__ SwishNormParams params, const Teams teams) {
  using Threads = Team<1, kIsWhole>;
  struct Inputs {
    typename Threads::template Runs<T> x, grad_y;
  };
  Threads team(params.norm, teams);
  ptx::pdl_wait_and_trigger();
  typename Threads::Values weight;
  typename Threads::Values bias;
  team.load_weights(weight, params.norm.weight, 1);
  team.load_weights(bias, params.norm.bias, 0);
  typename Threads::WeightGradients sums;
  const auto read = [&](std::int64_t row) {
    return Inputs{team.template load<T>(params.x, row, 0),
                  team.template load<T>(params.grad_y, row, 0)};
  };
  team.for_rows(read, [&](std::int64_t row, const Inputs& inputs) {
    typename Threads::Values standard;
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) standard[i] = inputs.x[i];
    const float rstd = team.standardise(standard, row);
    typename Threads::Values beside_norm;
    typename Threads::Values grad;
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float gate = math::sigmoid(fmaf(standard[i], weight[i], bias[i]));
      beside_norm[i] = inputs.grad_y[i] * gate;
      grad[i] = beside_norm[i] * inputs.x[i] * (1 - gate);
    }
    team.backward(grad, standard, rstd, weight, sums);
    team.template store<T>(params.result, row, 0, [&](int i) { return grad[i] + beside_norm[i]; });
  });
  team.store_partial(sums);
}

}  // namespace

void run(const SwishNormParams& params, Call& call) {
  const bool is_whole = has_whole_runs(params.norm.size, params.dtype, params.x, params.grad_y);
  with_run_type(params.dtype, is_whole, [&]<class T, bool kIsWhole>() {
    if (params.grad_y)
      return launch_teams<1, swish_norm_backward_kernel<T, kIsWhole>>(params, call);
    launch_teams<kThreadRuns<T>, swish_norm_kernel<T, kIsWhole>>(params, call);
  });
}

}  // namespace hyperfuse::hstu::sm80
