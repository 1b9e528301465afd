#include "hstu/gpu/mainloop.hpp"

#include <algorithm>

#include "core/dtype.hpp"

namespace hyperfuse::hstu {
namespace {

SliceSums plan_slice_sums(const Attention& problem, int own_rows, Call& call) {
  const Batch& batch = problem.batch;
  if (!batch.q_offsets || batch.key_rows < 2 * kSliceKeys) return {};
  SliceSums sums{.values = nullptr,
                 .queries = std::min({kMostSlicedQueries, own_rows, batch.query_rows}),
                 .width = round_up(problem.v_size, 8)};
  sums.values = call.scratch<float>(std::int64_t{batch.key_rows / kSliceKeys} * problem.heads *
                                    sums.queries * sums.width);
  return sums;
}

}  // namespace

Sweep plan_sweep(const Attention& problem, Pass pass, int own_rows, Call& call) {
  const Batch& batch = problem.batch;
  const Side queries{{problem.q, problem.grad_out}, batch.query_rows};
  const Side keys{{problem.k, problem.v}, batch.key_rows};
  Sweep sweep{.problem = problem,
              .own = owns_keys(pass) ? keys : queries,
              .streamed = owns_keys(pass) ? queries : keys,
              .weighted = {},
              .gradient = {},
              .schedule = {},
              .slice_sums = {}};
  if (has_weighted(pass)) sweep.weighted = owns_keys(pass) ? problem.grad_v : problem.out;
  if (has_gradient(pass)) sweep.gradient = owns_keys(pass) ? problem.grad_k : problem.grad_q;
  if (pass == Pass::out) sweep.slice_sums = plan_slice_sums(problem, own_rows, call);

  // The schedule zeroes what is before the first sequence and after the last. Between them there
  // can be the unused rows of a slot, and the keys of a sequence that has no queries.
  const bool has_gaps = owns_keys(pass) ? batch.q_offsets || batch.seq_lengths
                                        : !batch.q_offsets && batch.seq_lengths;
  const auto padded = [&](Out result, int width) {
    const std::int64_t row = result ? std::int64_t{problem.heads} * width : 0;
    if (has_gaps) call.enqueue_zeros(result, sweep.own.rows * row, problem.dtype);
    return PaddedResult{result, row * size_of(problem.dtype)};
  };
  const Tiling tiling{
      .owns_keys = owns_keys(pass), .rows = own_rows, .sliced_queries = sweep.slice_sums.queries};
  sweep.schedule = plan_schedule(problem, tiling, padded(sweep.weighted, problem.v_size),
                                 padded(sweep.gradient, problem.qk_size), call);
  return sweep;
}

void finish_sweep(const Sweep& sweep, Call& call) {
  if (sweep.slice_sums.values != nullptr) add_slices(sweep.problem, sweep.slice_sums, call);
}

}  // namespace hyperfuse::hstu
