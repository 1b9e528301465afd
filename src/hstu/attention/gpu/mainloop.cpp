#include "hstu/attention/gpu/mainloop.hpp"

#include <algorithm>

#include "core/dtype.hpp"

namespace hyperfuse::hstu {
namespace {

SplitKvPartials plan_split_kv(const GpuAttentionParams& problem, int block_m, Call& call) {
  const Batch& batch = problem.batch;
  if (!may_split_kv(problem)) return {};
  SplitKvPartials sums{.values = nullptr,
                       .queries = std::min({kMaxSplitQueries, block_m, batch.query_rows}),
                       .width = round_up(problem.v_size, 8)};
  sums.values = call.scratch<float>(std::int64_t{batch.key_rows / kSplitKeys} * problem.heads *
                                    sums.queries * sums.width);
  return sums;
}

}  // namespace

PaddedResult padded_result(const AttentionParams& problem, OutputRows result, int width, Pass pass,
                           Call& call) {
  // The scheduler zeroes the rows before the first sequence and after the last. Other unwritten
  // rows are the unused part of a slot, and the keys of a sequence with no queries.
  const Batch& batch = problem.batch;
  const bool has_gaps =
      is_kv_pass(pass) ? batch.q_offsets || batch.seq_lengths
                       : (batch.q_offsets ? batch.q_lengths : batch.seq_lengths).data != nullptr;
  const Operands side = is_kv_pass(pass) ? key_operands(problem) : query_operands(problem);
  const std::int64_t row = result ? std::int64_t{side.heads} * width : 0;
  if (has_gaps) call.enqueue_zeros(result, side.rows, row, problem.dtype);
  const int bytes = size_of(problem.dtype);
  return {{result.first, result.stride * bytes}, row * bytes};
}

MainloopParams plan_pass(const GpuAttentionParams& problem, Pass pass, int block_m, int block_n,
                         Call& call) {
  expect_entry_type(problem.bias.dtype);
  expect_entry_type(problem.mask.dtype);
  const Operands queries = query_operands(problem);
  const Operands keys = key_operands(problem);
  MainloopParams mainloop{.problem = problem,
                          .m = is_kv_pass(pass) ? keys : queries,
                          .n = is_kv_pass(pass) ? queries : keys,
                          .schedule = {},
                          .split_kv = {}};
  mainloop.split_kv = plan_split_kv(problem, block_m, call);

  const auto padded = [&](OutputRows result, int width) {
    return padded_result(problem, result, width, pass, call);
  };
  const Tiling tiling{.is_kv_pass = is_kv_pass(pass),
                      .rows = block_m,
                      .columns = block_n,
                      .split_queries = mainloop.split_kv.queries};
  mainloop.schedule =
      plan_schedule(problem, tiling, padded(pv_result(problem, pass), problem.v_size),
                    padded(dqk_result(problem, pass), problem.qk_size), call);
  return mainloop;
}

void finish_pass(const MainloopParams& mainloop, Call& call) {
  if (mainloop.split_kv.values == nullptr) return;
  combine_splits(mainloop.problem, mainloop.split_kv, &mainloop.schedule.state->tiles, call);
}

}  // namespace hyperfuse::hstu
