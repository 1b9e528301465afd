// `rank` on a GPU. The scan counts every item that beats the target, so the excluded ones that do
// are taken off. Those pairs and the targets are scored by the scan's own arithmetic.
#include "retrieval/common/gpu/mainloop.cuh"
#include "retrieval/top_k/sm80/search.cuh"

namespace hyperfuse::retrieval::sm80 {
namespace {

constexpr int kThreads = 256;

// A block multiplies the two sides of kBlockM pairs, and uses the diagonal. The pairs are the
// distinct exclusions, or else the queries with their targets.
template <class Operand>
__global__ void __launch_bounds__(kMainloopThreads, 1)
    score_pairs_kernel(const __grid_constant__ RankParams params, const Search search,
                       bool of_exclusions) {
  __shared__ Mainloop<Operand, kBlockM> mainloop;
  ptx::pdl_wait_and_trigger();
  const auto pair_at = [&](int i) -> Pair {
    const std::int64_t number = std::int64_t{blockIdx.x} * kBlockM + i;
    if (number >= (of_exclusions ? params.exclude.count : params.queries))
      return {kNoItem, kNoItem};
    if (of_exclusions) return search.distinct[number];
    const std::int64_t target = params.targets[number];
    return {static_cast<int>(number), params.is_item(target) ? static_cast<int>(target) : kNoItem};
  };
  const auto use = [&](Pair pair, float score) {
    if (pair.item == kNoItem || isnan(score)) return;
    QueryState& state = search.states[pair.query];
    const Key key = key_of(score, pair.item);
    if (!of_exclusions) {
      state.threshold = key;
    } else if (key == state.threshold) {
      state.is_void = 1;
    } else if (key > state.threshold) {
      atomicSub(&state.count, 1);
    }
  };
  mainloop.score(
      params, 1, [&](int i) { return pair_at(i).query; },
      [&](int /*tile*/) { return [&](int i) { return pair_at(i).item; }; },
      [&](int /*tile*/, const float (&scores)[kBlockM / 2]) {
        const int row = gpu::warp_index() * gpu::kWarpRows + gpu::first_lane_row();
        float diagonal[2] = {NAN, NAN};
        HF_UNROLL
        for (int i = 0; i < kBlockM / 2; ++i) {
          if (gpu::first_lane_column() + gpu::column_of(i) == row + 8 * gpu::half_of(i))
            diagonal[gpu::half_of(i)] = scores[i];
        }
        use(pair_at(row), diagonal[0]);
        use(pair_at(row + 8), diagonal[1]);
      });
}

__global__ void __launch_bounds__(kThreads)
    write_kernel(const __grid_constant__ RankParams params, const QueryState* states,
                 const ErrorSink errors) {
  const auto query = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  ptx::pdl_wait_and_trigger();
  if (query >= params.queries) return;
  errors.report(params.bad_target(query));
  const QueryState& state = states[query];
  const bool has_place =
      state.threshold != 0 && state.is_void + states[params.queries].is_void == 0;
  params.ranks[query] = has_place ? std::int64_t{state.count} + 1 : params.no_rank();
}

}  // namespace

void run(const RankParams& params, Call& call) {
  const Search search = begin_search(params, true, call);
  with_operand(params, [&]<class Operand>() {
    const auto score_pairs = [&](std::int64_t count, bool of_exclusions) {
      if (count == 0 || params.items == 0) return;
      gpu::Launch{.blocks = ceil_div(count, kBlockM), .threads = kMainloopThreads}.enqueue(
          call, score_pairs_kernel<Operand>, params, search, of_exclusions);
    };
    score_pairs(params.queries, false);
    score_pairs(params.exclude.count, true);
  });
  enqueue_scan({params, {.tiles = tiles_of(params)}, search.states, nullptr, 0}, call);
  gpu::Launch{.blocks = ceil_div(params.queries, kThreads), .threads = kThreads}.enqueue(
      call, write_kernel, params, search.states, call.error_sink(reject_value));
}

}  // namespace hyperfuse::retrieval::sm80
