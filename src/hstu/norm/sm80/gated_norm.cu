// The output norm with the gate, the concatenation and dropout, and its backward.
#include "gpu/silu.cuh"
#include "hstu/norm/sm80/norm.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

// Dropout's factors for a thread's values of one segment.
template <int kRuns>
class DropoutFactors {
 public:
  template <class Threads>
  HF_DEVICE DropoutFactors(const Dropout& dropout, std::uint64_t key, const Threads& team,
                           std::int64_t row, int segment)
      : dropout_(dropout) {
    HF_UNROLL
    for (int run = 0; run < kRuns; ++run)
      bits_[run] = Dropout::counter(row, segment, team.column(run));
    if (!dropout) return;  // No bits are below a threshold of 0.
    HF_UNROLL
    for (int run = 0; run < kRuns; ++run) bits_[run].encrypt(key);
  }

  HF_DEVICE float operator[](int i) const {
    return dropout_.factor<float>(bits_[i / kRun].half_word(i % kRun));
  }

 private:
  const Dropout& dropout_;
  Philox bits_[kRuns];
};

template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kMaxTeam<T>)
    gated_norm_kernel(const __grid_constant__ GatedNormParams params, const Teams teams) {
  using Threads = Team<kThreadRuns<T>, kIsWhole>;
  struct Inputs {
    typename Threads::template Runs<T> x, u;
  };
  Threads team(params.norm, teams);
  ptx::pdl_wait_and_trigger();
  typename Threads::Values weight;
  typename Threads::Values bias;
  team.load_weights(weight, params.norm.weight, 1);
  team.load_weights(bias, params.norm.bias, 0);
  const std::uint64_t key = params.dropout.key();
  const auto read = [&](std::int64_t row) {
    return Inputs{team.template load<T>(params.x, row, team.group()),
                  team.template load<T>(params.u, row, team.group())};
  };
  team.for_rows(read, [&](std::int64_t row, const Inputs& inputs) {
    const auto store = [&](int part, auto value_at) {
      const int segment = params.segment(part, team.group());
      const DropoutFactors<kThreadRuns<T>> factors(params.dropout, key, team, row, segment);
      team.template store<T>(params.y, row, segment,
                             [&](int i) { return value_at(i) * factors[i]; });
    };
    typename Threads::Values x;
    typename Threads::Values gate;
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) {
      x[i] = inputs.x[i];
      gate[i] = inputs.u[i] * math::sigmoid(inputs.u[i]);
    }
    if (params.concat) {
      store(kGatePart, [&](int i) { return gate[i]; });
      store(kInputPart, [&](int i) { return x[i]; });
    }
    team.standardise(x, row);
    store(kGatedPart, [&](int i) { return gate[i] * fmaf(x[i], weight[i], bias[i]); });
  });
}

// It has five inputs, so a thread takes one run of each.
template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kMaxTeam<float>)
    gated_norm_backward_kernel(const __grid_constant__ GatedNormParams params, const Teams teams) {
  using Threads = Team<1, kIsWhole>;
  Threads team(params.norm, teams);
  ptx::pdl_wait_and_trigger();
  typename Threads::Values weight;
  typename Threads::Values bias;
  team.load_weights(weight, params.norm.weight, 1);
  team.load_weights(bias, params.norm.bias, 0);
  const std::uint64_t key = params.dropout.key();
  const int group = team.group();
  typename Threads::WeightGradients sums;
  struct Inputs {
    typename Threads::template Runs<T> x, u, grads[kParts];
  };
  const auto read = [&](std::int64_t row) {
    const auto grad_of = [&](int part) {
      return team.template load<T>(params.has(part) ? params.grad_y : InputRows{}, row,
                                   params.segment(part, group));
    };
    return Inputs{team.template load<T>(params.x, row, group),
                  team.template load<T>(params.u, row, group),
                  {grad_of(kGatePart), grad_of(kInputPart), grad_of(kGatedPart)}};
  };
  const auto body = [&](std::int64_t row, const Inputs& inputs) {
    const auto add_part = [&](typename Threads::Values& values, int part) {
      if (!params.has(part)) return;
      const DropoutFactors<1> factors(params.dropout, key, team, row, params.segment(part, group));
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = fmaf(inputs.grads[part][i], factors[i], values[i]);
    };
    typename Threads::Values standard;
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) standard[i] = inputs.x[i];
    const float rstd = team.standardise(standard, row);
    typename Threads::Values grad = {};
    typename Threads::Values grad_u = {};
    add_part(grad, kGatedPart);
    add_part(grad_u, kGatePart);
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const gpu::Silu<float> gate(inputs.u[i],
                                  fmaf(grad[i], fmaf(standard[i], weight[i], bias[i]), grad_u[i]));
      grad_u[i] = gate.ds;
      grad[i] *= gate.value;
    }
    team.template store<T>(params.grad_u, row, group, [&](int i) { return grad_u[i]; });
    team.backward(grad, standard, rstd, weight, sums);
    add_part(grad, kInputPart);
    team.template store<T>(params.grad_x, row, group, [&](int i) { return grad[i]; });
  };
  if constexpr (kIsWhole && sizeof(T) == 2) {
    team.for_rows(read, body);
  } else {
    team.for_rows([&](std::int64_t row) { body(row, read(row)); });
  }
  team.store_partial(sums);
}

}  // namespace

void run(const GatedNormParams& params, Call& call) {
  const bool is_whole = has_whole_runs(params.norm.size, params.dtype, params.x, params.u,
                                       params.grad_y, params.grad_u);
  with_run_type(params.dtype, is_whole, [&]<class T, bool kIsWhole>() {
    if (params.is_backward)
      return launch_teams<1, gated_norm_backward_kernel<T, kIsWhole>>(params, call);
    launch_teams<kThreadRuns<T>, gated_norm_kernel<T, kIsWhole>>(params, call);
  });
}

}  // namespace hyperfuse::hstu::sm80
