// A dense bias's gradient. A task is a patch of it, summed over the sequences and heads that share
// it.
#include "core/dtype.hpp"
#include "hstu/backends.hpp"
#include "hstu/cpu/tasks.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

constexpr int kPatchRows = 192;

struct alignas(64) Sums {
  float patch[room_for(kPatchRows, kKeyTile)];
};

// The first row and key are the patch's corner.
void write_patch(const Job& job, std::int64_t slice, int first_row, int first_key) {
  const Attention& problem = job.problem;
  const BiasGradient& grad = problem.grad_bias;
  const Tile sums = zeros_in(thread_memory<Sums>().patch, kPatchRows, kKeyTile);
  // A shared axis has size 1, so its loop takes every step; any other takes one.
  for (auto index = static_cast<int>(slice / grad.heads); index < problem.batch.sequences;
       index += grad.sequences) {
    Sequence sequence{};
    problem.batch.read(index, sequence);
    const Range queries = queries_of(sequence).within({first_row, first_row + kPatchRows});
    if (queries.size() <= 0 || first_key >= sequence.length) continue;
    for (auto head = static_cast<int>(slice % grad.heads); head < problem.heads;
         head += grad.heads) {
      HeadTiles tiles(job, sequence, head, {});
      tiles.sweep(first_key, queries, [&](Range block) {
        tiles.add_grad_scores(sums.from_row(block.begin - first_row));
      });
    }
  }
  const auto size = static_cast<int>(grad.size);
  const std::int64_t corner = (slice * size + first_row) * size + first_key;
  job.machine.store(
      sums, smaller(size - first_row, kPatchRows), smaller(size - first_key, kKeyTile), 1,
      grad.values.as<std::byte>() + corner * size_of(problem.bias.dtype), problem.bias.dtype, size);
}

}  // namespace

void bias_backward(const Attention& problem, Call& call) {
  simd::enqueue(call, [problem](const Machine& machine) {
    const Job job(machine, problem);
    const BiasGradient& grad = problem.grad_bias;
    const std::int64_t down = ceil_div(grad.size, kPatchRows);
    const std::int64_t across = ceil_div(grad.size, kKeyTile);
    for_each_task(machine.threads, down * across * grad.sequences * grad.heads,
                  [&](std::int64_t task) {
                    write_patch(job, task / across / down,
                                static_cast<int>(task / across % down * kPatchRows),
                                static_cast<int>(task % across * kKeyTile));
                  });
  });
}

}  // namespace hyperfuse::hstu::cpu
