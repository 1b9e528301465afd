// The loss on a GPU. A warp has a query, and each of its teams some of the negatives. One read of
// those gives the loss and the query's gradient, with an online softmax.
#include <cub/block/block_reduce.cuh>

#include "math/functions.hpp"
#include "retrieval/loss/sm80/launchers.hpp"
#include "retrieval/loss/sm80/team.cuh"

namespace hyperfuse::retrieval::sm80 {
namespace {

constexpr int kTotalThreads = 1024;

template <class Team>
struct RunningSoftmax {
  float maximum = kNoMaximum<float>;
  float sum = 0;
  typename Team::Values rows = {};  // Each negative's, times its scale and its term.

  HF_DEVICE void raise_maximum(float raised) {
    const float kept = math::exp(maximum - raised);
    maximum = raised;
    sum *= kept;
    HF_UNROLL
    for (float& value : rows) value *= kept;
  }

  // Gives every team the sums of the whole warp.
  HF_DEVICE void merge_teams(const Team& team) {
    HF_NO_UNROLL
    for (int distance = team.lanes; distance < gpu::kWarpSize; distance *= 2) {
      const auto other = [&](float own) { return __shfl_xor_sync(gpu::kAllLanes, own, distance); };
      raise_maximum(fmaxf(maximum, other(maximum)));
      sum += other(sum);
      HF_UNROLL
      for (float& value : rows) value += other(value);
    }
  }
};

// Adds the negatives that the lanes name, `count` at most, and saves their scores.
template <class T, class Team>
HF_DEVICE void add_negatives(const LossParams& params, const Team& team,
                             const typename Team::Values& query, int lanes_item, int count,
                             float* saved_scores, RunningSoftmax<Team>& softmax) {
  const float lanes_log_q = lanes_item == kNoItem ? 0 : params.log_q_of<float>(lanes_item);
  const int teams = gpu::kWarpSize / team.lanes;
  const int own_team = gpu::lane_index() / team.lanes;
  HF_NO_UNROLL
  for (int first = 0; first < count; first += teams * Team::kBatch) {
    const auto owner = [&](int n) { return first + n * teams + own_team; };
    typename Team::template Row<T> rows[Team::kBatch];
    bool counts[Team::kBatch];
    HF_UNROLL
    for (int n = 0; n < Team::kBatch; ++n) {
      const int item = __shfl_sync(gpu::kAllLanes, lanes_item, owner(n));
      counts[n] = item != kNoItem;
      rows[n] = team.load(params.table.at<T>(item), counts[n]);
    }
    float scales[Team::kBatch];
    float scores[Team::kBatch];
    float maximum = softmax.maximum;
    HF_UNROLL
    for (int n = 0; n < Team::kBatch; ++n) {
      const float scale = team.scale_of(params, rows[n]);
      const float score = fmaf(team.dot(query, rows[n]), scale,
                               -__shfl_sync(gpu::kAllLanes, lanes_log_q, owner(n)));
      scales[n] = counts[n] ? scale : 0;
      scores[n] = counts[n] ? score : -INFINITY;
      maximum = fmaxf(maximum, scores[n]);
      if (team.lane == 0 && owner(n) < count) saved_scores[owner(n)] = scores[n];
    }
    softmax.raise_maximum(maximum);
    HF_UNROLL
    for (int n = 0; n < Team::kBatch; ++n) {
      const float term = math::exp(scores[n] - maximum);
      softmax.sum += term;
      HF_UNROLL
      for (int i = 0; i < Team::kValues; ++i)
        softmax.rows[i] = fmaf(term * scales[n], rows[n][i], softmax.rows[i]);
    }
  }
}

// Returns whether they are all rows of the table.
template <class T, class Team>
HF_DEVICE bool add_own_negatives(const LossParams& params, const Team& team, int row,
                                 const typename Team::Values& query, RunningSoftmax<Team>& softmax,
                                 ErrorSink errors) {
  const std::int64_t target = params.targets[row];
  float* scores = params.saved<float>().scores + std::int64_t{row} * params.negatives;
  const auto negative_at = [&](int j) {
    return j < params.negatives ? params.negative(row, j) : 0;
  };
  int bad_place = -1;
  std::int64_t next = negative_at(gpu::lane_index());
  HF_NO_UNROLL
  for (int first = 0; first < params.negatives; first += gpu::kWarpSize) {
    const int j = first + gpu::lane_index();
    if (j < params.negatives && !params.is_item(next)) bad_place = j;
    const int item = j < params.negatives ? params.counted(next, target) : kNoItem;
    next = negative_at(j + gpu::kWarpSize);
    add_negatives<T>(params, team, query, item, min(params.negatives - first, gpu::kWarpSize),
                     scores + first, softmax);
  }
  softmax.merge_teams(team);
  bad_place = __reduce_max_sync(gpu::kAllLanes, bad_place);
  if (bad_place >= 0 && gpu::lane_index() == 0) errors.report(params.bad_negative(row, bad_place));
  return bad_place < 0;
}

template <class T, class Team>
__global__ void __launch_bounds__(kThreads, Team::kResidentBlocks)
    loss_kernel(const __grid_constant__ LossForwardParams params, const ErrorSink errors) {
  const Team team(params.width);
  const int row = query_of_warp();
  const int lane = gpu::lane_index();
  ptx::pdl_wait_and_trigger();
  if (row >= params.queries) return;
  const Saved<float> saved = params.saved<float>();
  const auto weight = params.weight<float>(row);
  RunningSoftmax<Team> running;
  Softmax<float> softmax{};
  float loss = 0;
  if (weight == 0) {
    float* scores = saved.scores + std::int64_t{row} * params.own_negatives();
    for (int j = lane; j < params.own_negatives(); j += gpu::kWarpSize) scores[j] = 0;
  } else {
    typename Team::Values query;
    team.read(query, params.query, row, true);
    bool is_valid = true;
    if (params.is_shared) {
      running.maximum = saved.softmaxes[row].maximum;
      running.sum = saved.softmaxes[row].factor;
      team.read(running.rows, {{{saved.directions}, params.width}}, row, true);
    } else {
      is_valid = add_own_negatives<T>(params, team, row, query, running, errors);
    }

    // The positive joins them.
    const BadValue bad_target = params.bad_target(row);
    if (lane == 0) errors.report(bad_target);
    is_valid = is_valid && !bad_target;
    const std::int64_t target = params.targets[row];
    typename Team::Values positive;
    team.read(positive, params.positives ? params.positives : params.table,
              params.positives ? row : target, is_valid);
    const float scale = team.scale_of(params, positive);
    const float score =
        fmaf(team.dot(query, positive), scale, is_valid ? -params.log_q_of<float>(target) : NAN);
    loss = weight * finish_softmax(score, running.maximum, running.sum, softmax);
    HF_UNROLL
    for (int i = 0; i < Team::kValues; ++i)
      running.rows[i] =
          fmaf(-softmax.negatives * scale, positive[i], softmax.factor * running.rows[i]);
  }
  __syncwarp();
  if (lane < team.lanes) team.write({saved.directions}, DType::float32, row, running.rows, 1);
  if (lane > 0) return;
  saved.softmaxes[row] = softmax;
  params.row_losses.as<float>()[row] = loss;
}

__global__ void __launch_bounds__(kTotalThreads)
    totals_kernel(const __grid_constant__ LossForwardParams params) {
  using Reduce = cub::BlockReduce<double, kTotalThreads>;
  __shared__ Reduce::TempStorage storage[2];
  ptx::pdl_wait_and_trigger();
  double losses = 0;
  double weights = 0;
#pragma unroll 8
  for (auto row = static_cast<int>(threadIdx.x); row < params.queries; row += kTotalThreads) {
    losses += params.row_losses.as<float>()[row];
    weights += params.weight<float>(row);
  }
  losses = Reduce(storage[0]).Sum(losses);
  weights = Reduce(storage[1]).Sum(weights);
  if (threadIdx.x == 0) params.write_totals<float>(losses, weights);
}

}  // namespace

void run(const LossForwardParams& params, Call& call) {
  if (params.queries > 0) {
    if (params.is_shared) attend_shared_negatives(params, call);
    with_team(params, [&]<class Team>() {
      gpu::with_device_type(params.table.dtype, [&]<class T>() {
        launch_for_queries(params).enqueue(call, loss_kernel<T, Team>, params,
                                           call.error_sink(reject_value));
      });
    });
  }
  gpu::Launch{.blocks = 1, .threads = kTotalThreads}.enqueue(call, totals_kernel, params);
}

}  // namespace hyperfuse::retrieval::sm80
