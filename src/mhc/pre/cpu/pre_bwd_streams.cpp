// The second pass of `pre`'s backward. A task is one column tile, in all streams, for a group of
// tokens. Two GEMMs give the gradients of x and of that tile of `fn`.
#include "mhc/pre/cpu/pre_bwd.hpp"
#include "mhc/pre/params.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

constexpr int kBlockTokens = 24;
constexpr int kMaxPitch = simd::pitch_for(kMaxStreams * kBackwardTileColumns);
// Each group has its own partial sums for `fn`. The group count is independent of the threads, and
// so are the bits.
constexpr int kEnoughTasks = 32;
constexpr int kLeastGroupTokens = 128;

// Each row holds the column tile of every stream, padded, one after another.
struct alignas(64) Buffers {
  float fn[mix_count(kMaxStreams) * kMaxPitch];
  float grad_fn[mix_count(kMaxStreams) * kMaxPitch];
  float x[kBlockTokens * kMaxPitch];
  float grad_x[kBlockTokens * kMaxPitch];
  float grad_y[kBackwardTileColumns];
};

struct SharedState {
  const Machine& machine;
  const PreBackwardParams& backward;
  const std::optional<PostBackwardParams>& previous;
  const PostGradients* post_gradients;
  const TokenGrads* coefficient_grads;
};

class TileTask {
 public:
  TileTask(const SharedState& shared, ColumnTiles tiles, std::int64_t tile)
      : reader_(shared.machine, shared.backward,
                shared.previous ? &shared.previous->forward : nullptr),
        shared_(shared),
        machine_(shared.machine),
        pre_(shared.backward.forward),
        tile_(tile),
        columns_(tiles[tile]),
        padded_(round_up(columns_.count, simd::kPadding)),
        width_(pre_.streams * padded_),
        pitch_(simd::pitch_for(width_)) {}

  // The two results are laid out as the weights, and may be null.
  void run(Range64 tokens, float* grad_fn, double* grad_norm_weight) {
    for (int row = 0; row < pre_.rows(); ++row) {
      machine_.widen(
          array_of(pre_.fn, DType::float32, pre_.streams, pre_.width).block(row, columns_),
          streams_in(buffers_.fn, row));
    }
    if (grad_norm_weight != nullptr)
      std::fill_n(grad_norm_weight + columns_.first, columns_.count, 0);
    for (std::int64_t first = tokens.begin; first < tokens.end; first += kBlockTokens) {
      const auto count = static_cast<int>(std::min<std::int64_t>(tokens.end - first, kBlockTokens));
      for (int i = 0; i < count; ++i) begin_token(first + i, i, grad_norm_weight);
      const simd::Block dots{shared_.coefficient_grads[first].dots, DType::float32, count,
                             pre_.rows(), sizeof(TokenGrads) / sizeof(float)};
      machine_.exact.multiply({dots,
                               {buffers_.fn, pitch_},
                               {buffers_.grad_x, pitch_},
                               width_,
                               true,
                               outputs_of({first, first + count})});
      if (grad_fn != nullptr) {
        machine_.exact.multiply(
            {dots.transposed(),
             {buffers_.x, pitch_},
             {buffers_.grad_fn, pitch_},
             width_,
             first > tokens.begin,
             inputs_of({first + count, std::min(first + count + kBlockTokens, tokens.end)})});
      }
      for (int i = 0; i < count; ++i) finish_token(first + i, streams_in(buffers_.grad_x, i));
    }
    for (int row = 0; grad_fn != nullptr && row < pre_.rows(); ++row) {
      machine_.narrow(streams_in(buffers_.grad_fn, row), pre_.streams, columns_.count, 1,
                      grad_fn + row * pre_.streams * pre_.width + columns_.first, DType::float32,
                      pre_.width);
    }
  }

 private:
  Tile streams_in(float* rows, int row) const { return {rows + row * pitch_, padded_}; }

  simd::Block block_of(InputPtr array, int rows, Range64 tokens) const {
    if (!array) return {nullptr, pre_.dtype, 0, 0, 0};
    return array_of(array, pre_.dtype, rows, pre_.width)
        .block(tokens.begin, columns_, tokens.size());
  }

  std::array<simd::Block, 4> inputs_of(Range64 tokens) const {
    const PostParams* post_params = shared_.previous ? &shared_.previous->forward : nullptr;
    return {block_of(post_params != nullptr ? post_params->x : pre_.x, pre_.streams, tokens),
            block_of(post_params != nullptr ? post_params->h : InputPtr{}, 1, tokens),
            block_of(shared_.backward.grad_y, 1, tokens),
            block_of(shared_.backward.grad_x_from_later, pre_.streams, tokens)};
  }

  std::array<simd::Block, 2> outputs_of(Range64 tokens) const {
    return {block_of(shared_.backward.grad_x.in(), pre_.streams, tokens),
            block_of(shared_.previous ? shared_.previous->grad_h.in() : InputPtr{}, 1, tokens)};
  }

  // Loads the streams, and starts their gradient with every term but the projection's.
  void begin_token(std::int64_t token, int token_in_tile, double* grad_norm_weight) {
    const TokenGrads& token_grads = shared_.coefficient_grads[token];
    const Tile x = streams_in(buffers_.x, token_in_tile);
    const Tile grad_x = streams_in(buffers_.grad_x, token_in_tile);
    float* grad_y = buffers_.grad_y;
    reader_.read(token, columns_, x, grad_y);
    if (token_grads.norm && grad_norm_weight != nullptr) {
      reader_.read_norm(columns_, x, token_grads.gate);
      for (int i = 0; i < columns_.count; ++i) {
        grad_norm_weight[columns_.first + i] +=
            token_grads.norm->grad_weight(reader_.y[i], grad_y[i]);
      }
      reader_.undo_norm(*token_grads.norm, columns_.count, grad_y);
    }
    const InputPtr later = shared_.backward.grad_x_from_later;
    if (later) machine_.widen(streams_of(pre_, later).block(token, columns_), grad_x);
    for (int i = 0; i < pre_.streams; ++i) {
      const simd::Sources x_then_later = sources_of({x[i], grad_x.data - x.data}, later ? 2 : 1);
      const float weights[] = {token_grads.gate[i], token_grads.x_factor, 1};
      machine_.combine({x_then_later.after(sources_of({grad_y}, 1)), targets_of({grad_x[i]}, 1),
                        padded_, weights});
    }
  }

  void finish_token(std::int64_t token, Tile grad_x) const {
    if (shared_.post_gradients != nullptr)
      return shared_.post_gradients->take(token, tile_, grad_x);
    machine_.narrow(grad_x, pre_.streams, columns_.count, 1,
                    streams_of(pre_, shared_.backward.grad_x).at(token, 0, columns_.first),
                    pre_.dtype, pre_.width);
  }

  ColumnReader reader_;
  const SharedState& shared_;
  const Machine& machine_;
  const PreParams& pre_;
  std::int64_t tile_;
  Columns columns_;
  int padded_, width_, pitch_;
  Buffers& buffers_ = thread_memory<Buffers>();
};

void run_tiles(const SharedState& shared, ColumnTiles tiles) {
  const PreBackwardParams& backward = shared.backward;
  const PreParams& pre = backward.forward;
  const std::int64_t groups = std::min(ceil_div<std::int64_t>(kEnoughTasks, tiles.count()),
                                       ceil_div(pre.tokens, kLeastGroupTokens));
  const ColumnTiles weights{backward.grad_fn ? pre.rows() * pre.streams * pre.width : 0};
  // The first group writes straight to the result.
  const Parts<float> grad_fn(1, groups - 1, weights.width);
  const Parts<double> grad_norm_weight(1, groups, pre.norm_weight ? pre.width : 0);
  parallel_tasks(shared.machine.threads, groups * tiles.count(), [&](std::int64_t task) {
    const std::int64_t group = task % groups;
    TileTask(shared, tiles, task / groups)
        .run(
            nth_split(pre.tokens, groups, group),
            group > 0 && backward.grad_fn ? grad_fn.at(0, group - 1) : backward.grad_fn.as<float>(),
            pre.norm_weight ? grad_norm_weight.at(0, group) : nullptr);
  });
  for_each_tile(shared.machine, groups > 1 ? 1 : 0, weights, groups, [&](auto /*all*/, auto tile) {
    float* totals = backward.grad_fn.as<float>() + weights[tile].first;
    for (std::int64_t group = 1; group < groups; ++group) {
      const float* part = grad_fn.at(0, group - 1) + weights[tile].first;
      std::transform(part, part + weights[tile].count, totals, totals, std::plus());
    }
  });
  for (std::int64_t column = 0; pre.norm_weight && column < pre.width; ++column) {
    backward.grad_norm_weight.as<float>()[column] =
        static_cast<float>(grad_norm_weight.total(0, column));
  }
}

void enqueue(const PreBackwardParams& backward, const std::optional<PostBackwardParams>& previous,
             Call& call) {
  auto* coefficient_grads = call.scratch<TokenGrads>(backward.forward.tokens);
  simd::enqueue(call, [=](const Machine& machine) {
    coefficients_pass(machine, backward, previous ? &previous->forward : nullptr,
                      coefficient_grads);
    const ColumnTiles tiles{backward.forward.width, kBackwardTileColumns};
    if (!previous)
      return run_tiles({machine, backward, previous, nullptr, coefficient_grads}, tiles);
    const PostGradients gradients(machine, *previous, tiles);
    run_tiles({machine, backward, previous, &gradients, coefficient_grads}, tiles);
    gradients.finish();
  });
}

}  // namespace

void run(const PreBackwardParams& backward, Call& call, const PostBackwardParams* previous) {
  enqueue(backward, previous != nullptr ? std::optional(*previous) : std::nullopt, call);
}

}  // namespace hyperfuse::mhc::cpu
