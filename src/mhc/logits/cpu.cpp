// `logits` and its gradients, on a tile of `fn` and a block of tokens at a time.
#include "mhc/common/cpu.hpp"

#include "mhc/logits/params.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

constexpr int kBlockTokens = 24;
constexpr int kColumns = 256;  // So that a tile of `fn` and its gradient stay in L2.
constexpr int kPitch = simd::pitch_for(kColumns);

struct alignas(64) Buffers {
  float x[kBlockTokens * kPitch];
  float grad_x[kBlockTokens * kPitch];
  float fn[kMaxLogits * kPitch];
  float grad_fn[kMaxLogits * kPitch];
  float part[kBlockTokens * (kMaxLogits + 1)];
  double totals[kBlockTokens * (kMaxLogits + 1)];
};

simd::Block fn_tile(const LogitsParams& params, Columns columns) {
  return array_of(params.fn, DType::float32, params.rows, params.width).block(0, columns);
}

// Loads the block of tokens from `first`, and returns how many there are.
int load_tokens(const Machine& machine, const LogitsParams& params, std::int64_t first,
                Columns columns, Tile x) {
  const auto count = static_cast<int>(std::min<std::int64_t>(params.tokens - first, kBlockTokens));
  machine.widen(array_of(params.x, params.dtype, 1, params.width).block(first, columns, count), x);
  return count;
}

void project_block(const Machine& machine, const LogitsParams& params, std::int64_t first) {
  auto& buffers = thread_memory<Buffers>();
  const Tile x{buffers.x, kPitch};
  const ColumnTiles tiles{params.width, kColumns};
  const int sums = params.sums();
  std::fill_n(buffers.totals, kBlockTokens * sums, 0.0);
  int count = 0;
  for (std::int64_t tile = 0; tile < tiles.count(); ++tile) {
    const Columns columns = tiles[tile];
    count = load_tokens(machine, params, first, columns, x);
    machine.dots({x.block(count, columns.count), fn_tile(params, columns), buffers.part, sums});
    for (int i = 0; i < count; ++i)
      buffers.part[i * sums + params.rows] = machine.dot(x[i], x[i], columns.count);
    for (int i = 0; i < count * sums; ++i) buffers.totals[i] += buffers.part[i];
  }
  for (int i = 0; i < count; ++i) {
    const double* totals = buffers.totals + i * sums;
    // In fp32, so that an overflow shows.
    const auto squares = static_cast<float>(totals[params.rows]);
    for (int number = 0; number < sums; ++number)
      params.store<float>(first + i, number, static_cast<float>(totals[number]), squares);
  }
}

void find_tile_gradients(const Machine& machine, const LogitsBackwardParams& backward,
                         const float* grad_sums, Columns columns) {
  const LogitsParams& params = backward.forward;
  auto& buffers = thread_memory<Buffers>();
  const Tile x{buffers.x, kPitch};
  const Tile grad_x{buffers.grad_x, kPitch};
  const Tile fn{buffers.fn, kPitch};
  const Tile grad_fn{buffers.grad_fn, kPitch};
  const int padded = round_up(columns.count, simd::kPadding);
  const auto result = array_of(backward.grad_x, params.dtype, 1, params.width);
  machine.widen(fn_tile(params, columns), fn);
  for (std::int64_t first = 0; first < params.tokens; first += kBlockTokens) {
    const int count = load_tokens(machine, params, first, columns, x);
    const float* of_block = grad_sums + first * params.sums();
    for (int i = 0; i < count; ++i) {
      machine.combine({sources_of({x[i]}, 1), targets_of({grad_x[i]}, 1), padded,
                       of_block + i * params.sums() + params.rows});
    }
    const simd::Block dots{of_block, DType::float32, count, params.rows, params.sums()};
    machine.exact.multiply({dots, fn, grad_x, padded, true});
    if (backward.grad_fn)
      machine.exact.multiply({dots.transposed(), x, grad_fn, padded, first > 0});
    machine.narrow(grad_x, count, columns.count, 1, result.at(first, 0, columns.first),
                   params.dtype, params.width);
  }
  if (!backward.grad_fn) return;
  machine.narrow(grad_fn, params.rows, columns.count, 1,
                 backward.grad_fn.as<float>() + columns.first, DType::float32, params.width);
}

}  // namespace

void run(const LogitsParams& params, Call& call) {
  simd::enqueue(call, [params](const Machine& machine) {
    parallel_tasks(machine.threads, ceil_div(params.tokens, kBlockTokens), [&](std::int64_t block) {
      project_block(machine, params, block * kBlockTokens);
    });
  });
}

void run(const LogitsBackwardParams& backward, Call& call) {
  auto* grad_sums = call.scratch<float>(backward.forward.tokens * backward.forward.sums());
  simd::enqueue(call, [backward, grad_sums](const Machine& machine) {
    const LogitsParams& params = backward.forward;
    parallel_for(machine.threads, params.tokens, params.sums(), [&](Range64 tokens) {
      for (std::int64_t token = tokens.begin; token < tokens.end; ++token)
        backward.find_grad_sums<float>(token, grad_sums + token * params.sums());
    });
    const ColumnTiles tiles{params.width, kColumns};
    parallel_tasks(machine.threads, tiles.count(), [&](std::int64_t tile) {
      find_tile_gradients(machine, backward, grad_sums, tiles[tile]);
    });
  });
}

}  // namespace hyperfuse::mhc::cpu
