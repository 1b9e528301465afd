// What both passes of the step's backward read of a token, in fp32. After a `post`, the streams are
// worked out again each time, which costs less than keeping them in memory.
#pragma once

#include <optional>

#include "mhc/cpu/post.hpp"
#include "mhc/formulas/backward.hpp"

namespace hyperfuse::mhc::cpu {

// With all of a token's streams, these columns of `fn` and of its gradient stay in L2.
inline constexpr int kBackwardSlice = 256;

// What the first pass finds out about a token.
struct TokenAdjoint : Adjoint<kMaxStreams, float> {
  std::optional<NormBackward<float>> norm;
};

class StepColumns {
 public:
  StepColumns(const Machine& machine, const StepBackward& backward, const Mix* previous)
      : machine_(machine), backward_(backward), step_(backward.step), previous_(previous) {}

  // `columns` are at most kSlice, and `x` gets the n streams.
  void read(std::int64_t token, Columns columns, Tile x, float* grad_y) {
    machine_.widen(row_of(step_, backward_.grad_y).block(token, columns), {grad_y});
    if (previous_ == nullptr)
      return machine_.widen(streams_of(step_, step_.x).block(token, columns), x);
    const auto x_new = array_of(Out{rounded_}, step_.dtype, step_.streams, columns.count);
    mix_columns(machine_, *previous_, token, columns, x_new.rows(0, {}));
    machine_.widen(x_new.block(0, {0, columns.count}), x);
  }

  // The output norm's input and weight, from what `read` gave.
  void read_norm(Columns columns, Tile x, const float* gate) {
    const auto rounded = array_of(Out{rounded_}, step_.dtype, 1, columns.count);
    machine_.combine({sources_of(x, step_.streams), rounded.rows(0, {}), columns.count, gate});
    machine_.widen(rounded.block(0, {0, columns.count}), {y});
    machine_.widen(norm_weight_of(step_, columns), {weight});
  }

  // After `read_norm`.
  void undo_norm(const NormBackward<float>& norm, int count, float* grad_y) const {
    for (int i = 0; i < count; ++i) grad_y[i] = norm.grad_y(y[i], weight[i], grad_y[i]);
  }

  alignas(64) float y[kSlice];
  alignas(64) float weight[kSlice];

 private:
  alignas(64) std::byte rounded_[kMaxStreams * kSlice * sizeof(float)];
  const Machine& machine_;
  const StepBackward& backward_;
  const Step& step_;
  const Mix* previous_;
};

// The first pass, by tokens. It also writes the gradients of `scale`, `base` and a given gate.
void find_adjoints(const Machine& machine, const StepBackward& backward, const Mix* previous,
                   TokenAdjoint* adjoints);

}  // namespace hyperfuse::mhc::cpu
