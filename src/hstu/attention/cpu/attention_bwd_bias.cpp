// The gradient of a dense bias. A task is one tile of it, summed over the sequences and heads that
// share that tile.
#include "core/dtype.hpp"
#include "hstu/attention/cpu/tasks.hpp"
#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

constexpr int kTileRows = 192;

struct alignas(64) Sums {
  float tile[padded_size(kTileRows, kKeyTile)];
};

// Writes the tile that starts at (first_row, first_key) of one [size, size] matrix.
void write_tile(const Job& job, std::int64_t matrix, int first_row, int first_key) {
  const AttentionParams& problem = job.problem;
  const BiasGradient& grad = problem.grad_bias;
  const Tile sums = zeros_in(thread_memory<Sums>().tile, kTileRows, kKeyTile);
  // A broadcast axis has size 1, so its loop visits every index; otherwise it runs once.
  for (auto index = static_cast<int>(matrix / grad.heads); index < problem.batch.sequences;
       index += grad.sequences) {
    Sequence sequence{};
    problem.batch.read(index, sequence);
    const Range queries = queries_of(sequence).within({first_row, first_row + kTileRows});
    if (queries.size() <= 0 || first_key >= sequence.length) continue;
    for (auto head = static_cast<int>(matrix % grad.heads); head < problem.heads;
         head += grad.heads) {
      HeadTiles tiles(job, sequence, {head, head + 1}, {});
      tiles.for_each_block(first_key, queries, [&](Range block, int /*head*/) {
        tiles.add_grad_scores(sums.from_row(block.begin - first_row));
      });
    }
  }
  const auto size = static_cast<int>(grad.size);
  const std::int64_t corner = (matrix * size + first_row) * size + first_key;
  job.machine.store(sums, smaller(size - first_row, kTileRows), smaller(size - first_key, kKeyTile),
                    problem.bias_scale.as<float>(),
                    grad.values.as<std::byte>() + corner * size_of(problem.bias.dtype),
                    problem.bias.dtype, size);
}

}  // namespace

void bias_backward(const AttentionParams& problem, Call& call) {
  simd::enqueue(call, [problem](const Machine& machine) {
    const Job job(machine, problem);
    const BiasGradient& grad = problem.grad_bias;
    const std::int64_t down = ceil_div(grad.size, kTileRows);
    const std::int64_t across = ceil_div(grad.size, kKeyTile);
    parallel_tasks(
        machine.threads, down * across * grad.sequences * grad.heads, [&](std::int64_t task) {
          write_tile(job, task / across / down, static_cast<int>(task / across % down * kTileRows),
                     static_cast<int>(task % across * kKeyTile));
        });
  });
}

}  // namespace hyperfuse::hstu::cpu
