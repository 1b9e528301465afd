// The table's gradient, without atomics. A stable sort makes a run of each row's terms, and a team
// adds up a run in order.
//
// A popular row's run is long. So every aligned group of kGroup terms that lies within one run is
// summed first, and so is every such group of those sums. A run then has few parts at each level.
#include "gpu/sort.hpp"
#include "retrieval/loss/sm80/launchers.hpp"
#include "retrieval/loss/sm80/team.cuh"

namespace hyperfuse::retrieval::sm80 {
namespace {

constexpr int kGroup = 128;
constexpr int kLevels = 2;

struct alignas(16) Run {
  std::int64_t begin, end;
};

struct Sums {
  Terms terms;
  Matrix queries;
  Run* runs;               // [V]
  float* groups[kLevels];  // [count / kGroup, D], and [count / kGroup^2, D]
  bool is_begun;           // `grad_table` has the shared negatives' sums.
};

// Adds the terms of a run at level 0, and otherwise the sums of that level's groups.
template <class T, class Team>
HF_DEVICE void add_parts(const LossParams& params, const Sums& sums, const Team& team, int level,
                         Run run, typename Team::Values& total) {
  const auto add_batches = [&]<class Source>(const auto& part_at) {
    HF_NO_UNROLL
    for (std::int64_t first = run.begin; first < run.end; first += Team::kBatch) {
      typename Team::template Row<Source> rows[Team::kBatch];
      float coefficients[Team::kBatch];
      HF_UNROLL
      for (int n = 0; n < Team::kBatch; ++n) {
        const bool exists = first + n < run.end;
        rows[n] = team.load(part_at(exists ? first + n : first, coefficients[n]), exists);
      }
      HF_UNROLL
      for (int i = 0; i < Team::kValues; ++i) {
        float sum = coefficients[0] * rows[0][i];
        HF_UNROLL
        for (int n = 1; n < Team::kBatch; ++n) sum = fmaf(coefficients[n], rows[n][i], sum);
        total[i] += sum;
      }
    }
  };
  if (level > 0) {
    const float* groups = level == 1 ? sums.groups[0] : sums.groups[1];
    return add_batches.template operator()<float>([&](std::int64_t i, float& coefficient) {
      coefficient = 1;
      return groups + i * params.width;
    });
  }
  add_batches.template operator()<T>([&](std::int64_t i, float& coefficient) -> const T* {
    const Term term = sums.terms.values[i];
    coefficient = term.coefficient;
    if constexpr (std::is_same_v<T, float>) {
      if (const std::int64_t past = std::int64_t{term.source} - params.queries; past >= 0)
        return sums.terms.shared_sums + past * params.width;
    }
    return sums.queries.at<T>(term.source);
  });
}

// `runs` starts as zeros.
__global__ void __launch_bounds__(kThreads) find_runs_kernel(const Sums sums, std::uint32_t items) {
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  const Terms& terms = sums.terms;
  const std::uint32_t item = i < terms.count ? terms.items[i] : items;
  if (item == items) return;
  if (i == 0 || terms.items[i - 1] != item) sums.runs[item].begin = i;
  if (i + 1 == terms.count || terms.items[i + 1] != item) sums.runs[item].end = i + 1;
}

// A team sums kGroup parts of `level`, which cover `span` terms.
template <class T, class Team>
__global__ void __launch_bounds__(kThreads, Team::kResidentBlocks)
    groups_kernel(const __grid_constant__ LossParams params, const __grid_constant__ Sums sums,
                  int level, std::int64_t span) {
  const Team team(params.width);
  const std::int64_t group = team.index_in_grid();
  ptx::pdl_wait_and_trigger();
  if ((group + 1) * span > sums.terms.count) return;
  const std::uint32_t item = sums.terms.items[group * span];
  if (!params.is_item(item) || sums.terms.items[(group + 1) * span - 1] != item) return;
  typename Team::Values total = {};
  add_parts<T>(params, sums, team, level, {group * kGroup, (group + 1) * kGroup}, total);
  team.write({level == 0 ? sums.groups[0] : sums.groups[1]}, DType::float32, group, total, 1);
}

template <class Own>
constexpr int kResidentRowBlocks = std::is_same_v<Own, Team<4, 8>> ? 7 : Own::kResidentBlocks;

template <class T, class Team>
__global__ void __launch_bounds__(kThreads, kResidentRowBlocks<Team>)
    rows_kernel(const __grid_constant__ LossBackwardParams params,
                const __grid_constant__ Sums sums) {
  const Team team(params.width);
  const std::int64_t item = team.index_in_grid();
  ptx::pdl_wait_and_trigger();
  const bool exists = item < params.items;
  Run run = exists ? sums.runs[item] : Run{};
  const bool has_gradient = exists && (sums.is_begun || run.begin < run.end);
  // Most runs are short, so the limit is latency. The row waits in L2, and not in registers.
  const bool needs_norm = has_gradient && params.normalize;
  if (needs_norm) team.prefetch(params.table, item);
  typename Team::Values total;
  team.read(total, {{params.grad_table.in(), params.width}, params.table.dtype}, item,
            exists && sums.is_begun);
  // Each level has the two ends of the run that the next level's groups do not cover.
  HF_NO_UNROLL
  for (int step = 0; run.begin < run.end; ++step) {
    const int level = step / 2;
    const Run groups{ceil_div(run.begin, kGroup), run.end / kGroup};
    Run part{groups.end * kGroup, run.end};
    if (step % 2 == 1) {
      run = groups;
    } else if (level < kLevels && groups.begin < groups.end) {
      part = {run.begin, groups.begin * kGroup};
    } else {
      part = run;
      run = {};
    }
    add_parts<T>(params, sums, team, level, part, total);
  }
  __syncwarp();
  typename Team::Values row;
  team.read(row, params.table, item, needs_norm);
  const float factor = team.through_norm(params, total, row);
  if (!has_gradient) {
    HF_UNROLL
    for (float& value : total) value = 0;
  }
  if (exists)
    team.write(params.grad_table, params.table.dtype, item, total, has_gradient ? factor : 0);
}

template <class T, class Team>
void launch(const LossBackwardParams& params, const Sums& sums, void* stream) {
  const std::int64_t count = sums.terms.count;
  gpu::Launch{.blocks = ceil_div(count, kThreads), .threads = kThreads}.now(
      stream, find_runs_kernel, sums, params.items);
  std::int64_t span = kGroup;
  for (int level = 0; level < kLevels && span <= count; ++level, span *= kGroup) {
    Team::launch_for(count / span, params.width)
        .now(stream, groups_kernel<T, Team>, params, sums, level, span);
  }
  Team::launch_for(params.items, params.width).now(stream, rows_kernel<T, Team>, params, sums);
}

}  // namespace

void sum_terms(const LossBackwardParams& params, const Terms& terms, Call& call) {
  const std::int64_t groups = terms.count / kGroup;
  const Sums unsorted{.terms = terms,
                      .queries = params.is_shared ? params.wide_query : params.query,
                      .runs = call.scratch<Run>(params.items),
                      .groups = {call.scratch<float>(groups * params.width),
                                 call.scratch<float>(groups / kGroup * params.width)},
                      .is_begun = params.sums_in_place()};
  call.enqueue_zeros(OutputPtr{unsorted.runs}, 2 * std::int64_t{params.items}, DType::int64);
  const gpu::PairSort sort({terms.items, terms.values}, terms.count, params.items, call);
  with_team(params, [&]<class Team>() {
    gpu::with_device_type(unsorted.queries.dtype, [&]<class T>() {
      call.enqueue([params, unsorted, sort](void* stream) {
        const gpu::Pairs sorted = sort.run(stream);
        Sums sums = unsorted;
        sums.terms.items = sorted.keys;
        sums.terms.values = static_cast<Term*>(sorted.values);
        launch<T, Team>(params, sums, stream);
      });
    });
  });
}

}  // namespace hyperfuse::retrieval::sm80
