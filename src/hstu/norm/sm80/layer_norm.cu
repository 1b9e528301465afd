// The input norm with the residual's addition, and its backward.
#include "hstu/norm/sm80/norm.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

template <class Threads>
HF_DEVICE float standardise(Threads& team, typename Threads::Values& x, std::int64_t row,
                            const SpareRows& spare) {
  const float rstd = team.standardise(x, row);
  if (rstd > 0 || !team.exists(row) || !spare.holds(row)) [[likely]]
    return rstd;
  HF_UNROLL
  for (int i = 0; i < Threads::kValues; ++i) x[i] = 0;
  return 0;
}

template <class T, class Residual, bool kIsWhole>
__global__ void __launch_bounds__(kMaxTeam<Residual>,
                                  kIsWhole && sizeof(T) == sizeof(Residual) ? 0 : 1)
    layer_norm_kernel(const __grid_constant__ LayerNormParams params, const Teams teams) {
  using Threads = Team<kThreadRuns<Residual>, kIsWhole>;
  struct Inputs {
    typename Threads::template Runs<Residual> x;
    typename Threads::template Runs<T> update;
  };
  Threads team(params.norm, teams);
  ptx::pdl_wait_and_trigger();
  typename Threads::Values weight;
  typename Threads::Values bias;
  team.load_weights(weight, params.norm.weight, 1);
  team.load_weights(bias, params.norm.bias, 0);
  const auto read = [&](std::int64_t row) {
    return Inputs{team.template load<Residual>(params.x, row, 0),
                  team.template load<T>(params.update, row, 0)};
  };
  team.for_rows(read, [&](std::int64_t row, const Inputs& inputs) {
    typename Threads::Values x;
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) x[i] = inputs.x[i];
    if (params.x_new) {
      HF_UNROLL
      for (int i = 0; i < Threads::kValues; i += 2) {
        const auto sums = gpu::Vector<Residual, 2>::rounded(
            {x[i] + inputs.update[i], x[i + 1] + inputs.update[i + 1]});
        x[i] = sums[0];
        x[i + 1] = sums[1];
      }
      team.template store<Residual>(params.x_new, row, 0, [&](int i) { return x[i]; });
    }
    standardise(team, x, row, params.spare);
    team.template store<T>(params.y, row, 0, [&](int i) { return fmaf(x[i], weight[i], bias[i]); });
  });
}

template <class T, class Residual, bool kIsWhole>
__global__ void __launch_bounds__(kMaxTeam<Residual>)
    layer_norm_backward_kernel(const __grid_constant__ LayerNormParams params, const Teams teams) {
  using Threads = Team<kThreadRuns<Residual>, kIsWhole>;
  Threads team(params.norm, teams);
  ptx::pdl_wait_and_trigger();
  typename Threads::Values weight;
  team.load_weights(weight, params.norm.weight, 1);
  typename Threads::WeightGradients sums;
  team.for_rows([&](std::int64_t row) {
    const auto x = team.template load<Residual>(params.x, row, 0);
    const auto grad_y = team.template load<T>(params.grad_y, row, 0);
    const auto grad_x_new = team.template load<Residual>(params.grad_x_new, row, 0);
    typename Threads::Values standard;
    typename Threads::Values grad;
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) {
      standard[i] = x[i];
      grad[i] = grad_y[i];
    }
    const float rstd = standardise(team, standard, row, params.spare);
    team.backward(grad, standard, rstd, weight, sums);
    team.template store<Residual>(params.grad_x, row, 0,
                                  [&](int i) { return grad[i] + grad_x_new[i]; });
  });
  team.store_partial(sums);
}

template <class T, class Residual, bool kIsWhole>
void launch(const LayerNormParams& params, Call& call) {
  if (params.is_backward) {
    return launch_teams<kThreadRuns<Residual>, layer_norm_backward_kernel<T, Residual, kIsWhole>>(
        params, call);
  }
  launch_teams<kThreadRuns<Residual>, layer_norm_kernel<T, Residual, kIsWhole>>(params, call);
}

}  // namespace

void run(const LayerNormParams& params, Call& call) {
  const int size = params.norm.size;
  const bool is_whole = has_whole_runs(size, params.dtype, params.update, params.grad_y) &&
                        has_whole_runs(size, params.residual_dtype, params.x, params.grad_x_new);
  with_run_type(params.dtype, is_whole, [&]<class T, bool kIsWhole>() {
    const bool is_mixed = params.residual_dtype != params.dtype;
    (is_mixed ? launch<T, float, kIsWhole> : launch<T, T, kIsWhole>)(params, call);
  });
}

}  // namespace hyperfuse::hstu::sm80
