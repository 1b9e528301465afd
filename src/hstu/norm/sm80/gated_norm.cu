// The output norm with the gate, the concatenation and dropout, and its backward.
#include "gpu/silu.cuh"
#include "hstu/norm/sm80/norm.cuh"
#include "ptx/fence_operand.cuh"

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

// Replaces each u by its gate, and multiplies each of `grad` by the gate's derivative. The choice
// is outside the loops.
template <int kCount>
HF_DEVICE void activate(Gate gate, float (&u)[kCount], float (&grad)[kCount]) {
  if (gate == Gate::silu) {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const gpu::Silu<float> silu(u[i], grad[i]);
      u[i] = silu.value;
      grad[i] = silu.ds;
    }
  } else if (gate == Gate::sigmoid) {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      u[i] = math::sigmoid(u[i]);
      grad[i] *= fmaf(-u[i], u[i], u[i]);
    }
  }
}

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
    const std::int64_t dropout_row = params.dropout_row(row);
    const auto store = [&](int part, auto value_at) {
      const int segment = params.segment(part, team.group());
      const DropoutFactors<kThreadRuns<T>> factors(params.dropout, key, team, dropout_row, segment);
      team.template store<T>(params.y, row, segment,
                             [&](int i) { return value_at(i) * factors[i]; });
    };
    typename Threads::Values x;
    typename Threads::Values gate;
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) {
      x[i] = inputs.x[i];
      gate[i] = inputs.u[i];
    }
    typename Threads::Values unused = {};
    activate(params.gate, gate, unused);
    const GatedRow& parts = params.row;
    if (parts.has_gate) store(kGatePart, [&](int i) { return gate[i]; });
    if (parts.has_input && !parts.is_input_normed) store(kInputPart, [&](int i) { return x[i]; });
    team.standardise(x, row);
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) x[i] = fmaf(x[i], weight[i], bias[i]);
    if (parts.is_input_normed) store(kInputPart, [&](int i) { return x[i]; });
    store(kGatedPart, [&](int i) { return gate[i] * x[i]; });
  });
}

// Instructions are its limit, and two runs halve those for addresses and reductions. They take
// nearly all the registers.
template <class T, bool kIsWhole>
constexpr int kBackwardRuns = kIsWhole ? kThreadRuns<T> : 1;

template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kMaxTeam<float> / kBackwardRuns<T, kIsWhole>)
    gated_norm_backward_kernel(const __grid_constant__ GatedNormParams params, const Teams teams) {
  constexpr int kRuns = kBackwardRuns<T, kIsWhole>;
  using Threads = Team<kRuns, kIsWhole>;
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
      return team.template load<T>(params.row.has(part) ? params.grad_y : InputRows{}, row,
                                   params.segment(part, group));
    };
    return Inputs{team.template load<T>(params.x, row, group),
                  team.template load<T>(params.u, row, group),
                  {grad_of(kGatePart), grad_of(kInputPart), grad_of(kGatedPart)}};
  };
  const auto body = [&](std::int64_t row, const Inputs& inputs) {
    const std::int64_t dropout_row = params.dropout_row(row);
    // The part's dropout serves the forward's result too, whose value i is value_at(i).
    const auto add_part = [&](typename Threads::Values& values, int part, auto value_at) {
      if (!params.row.has(part)) return;
      const int segment = params.segment(part, group);
      const DropoutFactors<kRuns> factors(params.dropout, key, team, dropout_row, segment);
      HF_UNROLL
      for (int i = 0; i < Threads::kValues; ++i)
        values[i] = fmaf(inputs.grads[part][i], factors[i], values[i]);
      if (!params.y) return;
      team.template store<T>(params.y, row, segment,
                             [&](int i) { return value_at(i) * factors[i]; });
    };
    typename Threads::Values standard;
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) standard[i] = inputs.x[i];
    const float rstd = team.standardise(standard, row);
    const auto normed = [&](int i) { return fmaf(standard[i], weight[i], bias[i]); };
    typename Threads::Values gate;
    typename Threads::Values derivative;
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) {
      gate[i] = inputs.u[i];
      derivative[i] = 1;
    }
    activate(params.gate, gate, derivative);
    typename Threads::Values grad = {};
    typename Threads::Values grad_gate = {};
    add_part(grad, kGatedPart, [&](int i) { return gate[i] * normed(i); });
    add_part(grad_gate, kGatePart, [&](int i) { return gate[i]; });
    team.template store<T>(params.grad_u, row, group, [&](int i) {
      return fmaf(grad[i], normed(i), grad_gate[i]) * derivative[i];
    });
    HF_UNROLL
    for (int i = 0; i < Threads::kValues; ++i) grad[i] *= gate[i];
    if (params.row.is_input_normed) add_part(grad, kInputPart, normed);
    team.backward(grad, standard, rstd, weight, sums);
    // Otherwise x would be kept in fp32 since the first step, which spills.
    auto x = inputs.x;
    HF_UNROLL
    for (Run<T>& run : x.runs) ptx::fence_operand(run.words);
    if (!params.row.is_input_normed) add_part(grad, kInputPart, [&](int i) { return x[i]; });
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
      return launch_teams<kBackwardRuns<T, kIsWhole>, gated_norm_backward_kernel<T, kIsWhole>>(
          params, call);
    launch_teams<kThreadRuns<T>, gated_norm_kernel<T, kIsWhole>>(params, call);
  });
}

}  // namespace hyperfuse::hstu::sm80
