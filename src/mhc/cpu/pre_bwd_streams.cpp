// The second pass of the step's backward. A task is one slice of columns, in all the streams, for a
// group of tokens. It holds that part of `fn` and of its gradient, and meets them by two products.
#include "mhc/backends.hpp"
#include "mhc/cpu/pre_bwd.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

constexpr int kBlockTokens = 24;
constexpr int kMaxPitch = simd::pitch_for(kMaxStreams * kBackwardSlice);
// Each group has its own sums for `fn`. Their number does not follow the threads', so no bit does.
constexpr int kEnoughTasks = 32;
constexpr int kLeastGroupTokens = 128;

// Each row holds the slice of one stream after another's, padded.
struct alignas(64) Staged {
  float fn[mix_count(kMaxStreams) * kMaxPitch];
  float grad_fn[mix_count(kMaxStreams) * kMaxPitch];
  float x[kBlockTokens * kMaxPitch];
  float grad_x[kBlockTokens * kMaxPitch];
  float grad_y[kBackwardSlice];
};

struct Shared {
  const Machine& machine;
  const StepBackward& backward;
  const std::optional<MixBackward>& previous;
  const MixGradients* mix_gradients;
  const TokenAdjoint* adjoints;
};

class SliceTask {
 public:
  SliceTask(const Shared& shared, Slices slices, std::int64_t slice)
      : reader_(shared.machine, shared.backward, shared.previous ? &shared.previous->mix : nullptr),
        shared_(shared),
        machine_(shared.machine),
        step_(shared.backward.step),
        slice_(slice),
        columns_(slices[slice]),
        padded_(round_up(columns_.count, simd::kPadding)),
        width_(step_.streams * padded_),
        pitch_(simd::pitch_for(width_)) {}

  // The two results are laid out as the weights, and may be null.
  void run(Interval tokens, float* grad_fn, double* grad_norm_weight) {
    for (int row = 0; row < step_.rows(); ++row) {
      machine_.widen(
          array_of(step_.fn, DType::float32, step_.streams, step_.width).block(row, columns_),
          streams_in(staged_.fn, row));
    }
    if (grad_norm_weight != nullptr)
      std::fill_n(grad_norm_weight + columns_.first, columns_.count, 0);
    for (std::int64_t first = tokens.begin; first < tokens.end; first += kBlockTokens) {
      const auto count = static_cast<int>(std::min<std::int64_t>(tokens.end - first, kBlockTokens));
      for (int i = 0; i < count; ++i) begin_token(first + i, i, grad_norm_weight);
      const simd::Block dots{shared_.adjoints[first].dots, DType::float32, count, step_.rows(),
                             sizeof(TokenAdjoint) / sizeof(float)};
      machine_.exact.multiply({dots,
                               {staged_.fn, pitch_},
                               {staged_.grad_x, pitch_},
                               width_,
                               true,
                               outputs_of({first, first + count})});
      if (grad_fn != nullptr) {
        machine_.exact.multiply(
            {dots.transposed(),
             {staged_.x, pitch_},
             {staged_.grad_fn, pitch_},
             width_,
             first > tokens.begin,
             inputs_of({first + count, std::min(first + count + kBlockTokens, tokens.end)})});
      }
      for (int i = 0; i < count; ++i) finish_token(first + i, streams_in(staged_.grad_x, i));
    }
    for (int row = 0; grad_fn != nullptr && row < step_.rows(); ++row) {
      machine_.narrow(streams_in(staged_.grad_fn, row), step_.streams, columns_.count, 1,
                      grad_fn + row * step_.streams * step_.width + columns_.first, DType::float32,
                      step_.width);
    }
  }

 private:
  Tile streams_in(float* rows, int row) const { return {rows + row * pitch_, padded_}; }

  simd::Block block_of(In array, int rows, Interval tokens) const {
    if (!array) return {nullptr, step_.dtype, 0, 0, 0};
    return array_of(array, step_.dtype, rows, step_.width)
        .block(tokens.begin, columns_, tokens.size());
  }

  std::array<simd::Block, 4> inputs_of(Interval tokens) const {
    const Mix* mix = shared_.previous ? &shared_.previous->mix : nullptr;
    return {block_of(mix != nullptr ? mix->x : step_.x, step_.streams, tokens),
            block_of(mix != nullptr ? mix->h : In{}, 1, tokens),
            block_of(shared_.backward.grad_y, 1, tokens),
            block_of(shared_.backward.grad_x_from_later, step_.streams, tokens)};
  }

  std::array<simd::Block, 2> outputs_of(Interval tokens) const {
    return {block_of(shared_.backward.grad_x.in(), step_.streams, tokens),
            block_of(shared_.previous ? shared_.previous->grad_h.in() : In{}, 1, tokens)};
  }

  // Stages the streams, and all of their gradient but the projection's share.
  void begin_token(std::int64_t token, int place, double* grad_norm_weight) {
    const TokenAdjoint& adjoint = shared_.adjoints[token];
    const Tile x = streams_in(staged_.x, place);
    const Tile grad_x = streams_in(staged_.grad_x, place);
    float* grad_y = staged_.grad_y;
    reader_.read(token, columns_, x, grad_y);
    if (adjoint.norm && grad_norm_weight != nullptr) {
      reader_.read_norm(columns_, x, adjoint.gate);
      for (int i = 0; i < columns_.count; ++i) {
        grad_norm_weight[columns_.first + i] += adjoint.norm->grad_weight(reader_.y[i], grad_y[i]);
      }
      reader_.undo_norm(*adjoint.norm, columns_.count, grad_y);
    }
    const In later = shared_.backward.grad_x_from_later;
    if (later) machine_.widen(streams_of(step_, later).block(token, columns_), grad_x);
    for (int i = 0; i < step_.streams; ++i) {
      const simd::Sources x_then_later = sources_of({x[i], grad_x.data - x.data}, later ? 2 : 1);
      const float weights[] = {adjoint.gate[i], adjoint.x_factor, 1};
      machine_.combine({x_then_later.after(sources_of({grad_y}, 1)), targets_of({grad_x[i]}, 1),
                        padded_, weights});
    }
  }

  void finish_token(std::int64_t token, Tile grad_x) const {
    if (shared_.mix_gradients != nullptr) return shared_.mix_gradients->take(token, slice_, grad_x);
    machine_.narrow(grad_x, step_.streams, columns_.count, 1,
                    streams_of(step_, shared_.backward.grad_x).at(token, 0, columns_.first),
                    step_.dtype, step_.width);
  }

  StepColumns reader_;
  const Shared& shared_;
  const Machine& machine_;
  const Step& step_;
  std::int64_t slice_;
  Columns columns_;
  int padded_, width_, pitch_;
  Staged& staged_ = thread_memory<Staged>();
};

void run_slices(const Shared& shared, Slices slices) {
  const StepBackward& backward = shared.backward;
  const Step& step = backward.step;
  const std::int64_t groups = std::min(ceil_div<std::int64_t>(kEnoughTasks, slices.count()),
                                       ceil_div(step.tokens, kLeastGroupTokens));
  const Slices weights{backward.grad_fn ? step.rows() * step.streams * step.width : 0};
  // The first group's go straight to the result.
  const Parts<float> grad_fn(1, groups - 1, weights.width);
  const Parts<double> grad_norm_weight(1, groups, step.norm_weight ? step.width : 0);
  for_each_task(shared.machine.threads, groups * slices.count(), [&](std::int64_t task) {
    const std::int64_t group = task % groups;
    SliceTask(shared, slices, task / groups)
        .run(
            share_of(step.tokens, groups, group),
            group > 0 && backward.grad_fn ? grad_fn.at(0, group - 1) : backward.grad_fn.as<float>(),
            step.norm_weight ? grad_norm_weight.at(0, group) : nullptr);
  });
  for_each_slice(shared.machine, groups > 1 ? 1 : 0, weights, groups,
                 [&](auto /*all*/, auto slice) {
                   float* totals = backward.grad_fn.as<float>() + weights[slice].first;
                   for (std::int64_t group = 1; group < groups; ++group) {
                     const float* part = grad_fn.at(0, group - 1) + weights[slice].first;
                     std::transform(part, part + weights[slice].count, totals, totals, std::plus());
                   }
                 });
  for (std::int64_t column = 0; step.norm_weight && column < step.width; ++column) {
    backward.grad_norm_weight.as<float>()[column] =
        static_cast<float>(grad_norm_weight.total(0, column));
  }
}

void enqueue(const StepBackward& backward, const std::optional<MixBackward>& previous, Call& call) {
  auto* adjoints = call.scratch<TokenAdjoint>(backward.step.tokens);
  simd::enqueue(call, [=](const Machine& machine) {
    find_adjoints(machine, backward, previous ? &previous->mix : nullptr, adjoints);
    const Slices slices{backward.step.width, kBackwardSlice};
    if (!previous) return run_slices({machine, backward, previous, nullptr, adjoints}, slices);
    const MixGradients gradients(machine, *previous, slices);
    run_slices({machine, backward, previous, &gradients, adjoints}, slices);
    gradients.finish();
  });
}

}  // namespace

void run(const StepBackward& backward, Call& call) { enqueue(backward, std::nullopt, call); }

void run_fused(const StepBackward& backward, const MixBackward& previous, Call& call) {
  enqueue(backward, previous, call);
}

}  // namespace hyperfuse::mhc::cpu
