#include "mhc/common/cpu.hpp"
#include "mhc/sinkhorn/params.hpp"

namespace hyperfuse::mhc::cpu {

void run(const SinkhornParams& problem, Call& call) {
  simd::enqueue(call, [problem](const Machine& machine) {
    const int entries = problem.streams * problem.streams;
    const ColumnTiles groups{problem.matrices, 64};
    for_each_tile(machine, 1, groups, entries * problem.iters, [&](auto /*token*/, auto group) {
      const std::int64_t first = groups[group].first * entries;
      simd::mhc_kernels(machine.backend)
          .sinkhorn(
              {.count = groups[group].count,
               .streams = problem.streams,
               .iteration = problem.iteration<float>(),
               .logits = problem.logits.as<float>() + first,
               .grad_comb = problem.grad_comb ? problem.grad_comb.as<float>() + first : nullptr,
               .results = problem.result.as<float>() + first});
    });
  });
}

}  // namespace hyperfuse::mhc::cpu
