// The loss's gradients on a GPU. A warp writes those of a query and its positive, and lists the
// query's terms of the table's gradient: one for each own negative, and one for the positive.
#include "math/functions.hpp"
#include "retrieval/loss/sm80/launchers.hpp"
#include "retrieval/loss/sm80/team.cuh"

namespace hyperfuse::retrieval::sm80 {
namespace {

HF_DEVICE void list_terms(const LossBackwardParams& params, const Terms& terms, int row,
                          float of_dots) {
  const Saved<float> saved = params.saved<float>();
  const Softmax<float> softmax = saved.softmaxes[row];
  const int count = params.own_negatives();
  const std::int64_t target = params.targets[row];
  const auto list = [&](int j, int item, float probability) {
    const std::int64_t place = std::int64_t{row} * (count + 1) + j;
    terms.items[place] = item == kNoItem || of_dots == 0 ? params.items : item;
    terms.values[place] = {static_cast<std::uint32_t>(row), of_dots * probability};
  };
  constexpr int kBatch = 4;  // A lane's loads in flight.
  for (int first = gpu::lane_index(); first < count; first += kBatch * gpu::kWarpSize) {
    std::int64_t negatives[kBatch];
    float scores[kBatch];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int j = min(first + i * gpu::kWarpSize, count - 1);
      negatives[i] = params.negative(row, j);
      scores[i] = saved.scores[std::int64_t{row} * count + j];
    }
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (const int j = first + i * gpu::kWarpSize; j < count)
        list(j, params.counted(negatives[i], target),
             softmax.factor * math::exp(scores[i] - softmax.maximum));
    }
  }
  if (gpu::lane_index() > 0) return;
  // The positive's probability, less 1.
  list(count, !params.positives && params.is_item(target) ? static_cast<int>(target) : kNoItem,
       -softmax.negatives);
}

template <class Team>
__global__ void __launch_bounds__(kThreads, Team::kResidentBlocks)
    queries_kernel(const __grid_constant__ LossBackwardParams params, const Terms terms) {
  const Team team(params.width);
  const int row = query_of_warp();
  ptx::pdl_wait_and_trigger();
  if (row >= params.queries) return;
  const Saved<float> saved = params.saved<float>();
  const auto gradient = params.row_gradient<float>(row);
  const float of_dots = gradient * params.inverse_temperature.as<float>();
  const bool is_first_team = gpu::lane_index() < team.lanes;
  const bool reads = is_first_team && gradient != 0;
  typename Team::Values values;
  team.read(values, {{{saved.directions}, params.width}}, row, reads);
  if (is_first_team) team.write(params.grad_query, params.query.dtype, row, values, gradient);
  if (params.grad_positives) {
    typename Team::Values positive;
    team.read(values, params.query, row, reads);
    team.read(positive, params.positives, row, reads);
    float factor = 0;
    if (gradient != 0)
      factor =
          -of_dots * saved.softmaxes[row].negatives * team.through_norm(params, values, positive);
    if (is_first_team)
      team.write(params.grad_positives, params.positives.dtype, row, values, factor);
  }
  if (params.grad_table) list_terms(params, terms, row, of_dots);
}

}  // namespace

void run(const LossBackwardParams& params, Call& call) {
  Terms terms;
  if (params.grad_table) {
    const bool has_sums = params.is_shared && !params.sums_in_place();
    const std::int64_t sums = has_sums ? std::int64_t{params.query_parts()} * params.negatives : 0;
    const std::int64_t count = std::int64_t{params.queries} * (params.own_negatives() + 1) + sums;
    terms = {count, call.scratch<std::uint32_t>(count), call.scratch<Term>(count),
             call.scratch<float>(sums * params.width)};
  }
  with_team(params, [&]<class Team>() {
    launch_for_queries(params).enqueue(call, queries_kernel<Team>, params, terms);
  });
  if (!params.grad_table) return;
  if (params.is_shared && params.negatives > 0) sum_shared_negatives(params, terms, call);
  sum_terms(params, terms, call);
}

}  // namespace hyperfuse::retrieval::sm80
