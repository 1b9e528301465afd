#include "mhc/post/cpu.hpp"

#include "mhc/post/formulas.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

// [n + 1, n]: `post` for h, then `comb` for the streams.
struct Weights {
  float values[(kMaxStreams + 1) * kMaxStreams];

  Weights(const PostParams& params, std::int64_t token) {
    const int n = params.streams;
    std::copy_n(params.post.as<float>() + token * n, n, values);
    for (int i = 0; i < n; ++i) {
      for (int j = 0; j < n; ++j) values[(1 + i) * n + j] = params.comb_at<float>(token, i, j);
    }
  }
};

struct alignas(64) Buffers {
  float sources[(kMaxStreams + 1) * kTilePitch];
  float grad_x_new[kMaxStreams * kTilePitch];
};

}  // namespace

void post_columns(const Machine& machine, const PostParams& params, std::int64_t token,
                  Columns columns, const simd::Targets& x_new) {
  const Weights weights(params, token);
  const simd::Sources h = row_of(params, params.h).rows(token, columns);
  machine.combine({.sources = streams_of(params, params.x).rows(token, columns).after(h),
                   .targets = x_new,
                   .width = columns.count,
                   .weights = weights.values,
                   .source_step = params.streams});
}

void run_now(const Machine& machine, const PostParams& params) {
  const ColumnTiles tiles{params.width};
  for_each_tile(machine, params.tokens, tiles, 2 * params.streams + 1, [&](auto token, auto tile) {
    const Columns columns = tiles[tile];
    post_columns(machine, params, token, columns,
                 streams_of(params, params.x_new).rows(token, columns));
  });
}

PostGradients::PostGradients(const Machine& machine, const PostBackwardParams& backward,
                             ColumnTiles tiles)
    : machine_(machine),
      backward_(backward),
      tiles_(tiles),
      grad_weights_(backward.forward.tokens, tiles.count(),
                    (backward.forward.streams + 1) * backward.forward.streams) {}

void PostGradients::take(std::int64_t token, std::int64_t tile, Tile grad_x_new) const {
  const PostParams& params = backward_.forward;
  const int n = params.streams;
  const Columns columns = tiles_[tile];
  const Tile sources{thread_memory<Buffers>().sources, simd::pitch_for(columns.count)};
  machine_.widen(row_of(params, params.h).block(token, columns), sources);
  machine_.widen(streams_of(params, params.x).block(token, columns), sources.from_row(1));
  machine_.dots({grad_x_new.block(n, columns.count), sources.block(n + 1, columns.count),
                 grad_weights_.at(token, tile), n + 1});
  const Weights weights(params, token);
  const simd::Targets grad_h = row_of(params, backward_.grad_h).rows(token, columns);
  machine_.combine(
      {.sources = sources_of(grad_x_new, n),
       .targets = streams_of(params, backward_.grad_x).rows(token, columns).after(grad_h),
       .width = columns.count,
       .weights = weights.values,
       .target_step = n});
}

void PostGradients::finish() const {
  const int n = backward_.forward.streams;
  parallel_for(machine_.threads, backward_.forward.tokens, n * n * tiles_.count(),
               [&](Range64 tokens) {
                 for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
                   for (int i = 0; i < backward_.forward.weight_rows() * n; ++i) {
                     grad_weight_at<float>(backward_, token, i / n, i % n) =
                         static_cast<float>(grad_weights_.total(token, i % n * (n + 1) + i / n));
                   }
                 }
               });
}

void run(const PostParams& params, Call& call) {
  simd::enqueue(call, [params](const Machine& machine) { run_now(machine, params); });
}

void run(const PostBackwardParams& backward, Call& call) {
  simd::enqueue(call, [backward](const Machine& machine) {
    const PostParams& params = backward.forward;
    const ColumnTiles tiles{params.width, kTileColumns / 2};
    const PostGradients gradients(machine, backward, tiles);
    for_each_tile(
        machine, params.tokens, tiles, 3 * params.streams + 2, [&](auto token, auto tile) {
          const Tile grad_x_new{thread_memory<Buffers>().grad_x_new, simd::pitch_for(tiles.size)};
          machine.widen(streams_of(params, backward.grad_x_new).block(token, tiles[tile]),
                        grad_x_new);
          gradients.take(token, tile, grad_x_new);
        });
    gradients.finish();
  });
}

}  // namespace hyperfuse::mhc::cpu
