// Shared by the two passes of `pre`'s backward. After a `post`, both recompute x_new, which is
// cheaper than storing it.
#pragma once

#include <optional>

#include "mhc/post/cpu.hpp"
#include "mhc/pre/formulas/backward.hpp"

namespace hyperfuse::mhc::cpu {

// This many columns of `fn` and of its gradient, in all streams, stay in L2.
inline constexpr int kBackwardTileColumns = 256;

// The first pass's result for a token.
struct TokenGrads : CoefficientGrads<kMaxStreams, float> {
  std::optional<NormBackward<float>> norm;
};

class ColumnReader {
 public:
  ColumnReader(const Machine& machine, const PreBackwardParams& backward,
               const PostParams* previous)
      : machine_(machine), backward_(backward), pre_(backward.forward), previous_(previous) {}

  // `columns` are at most kTileColumns, and `x` gets the n streams.
  void read(std::int64_t token, Columns columns, Tile x, float* grad_y) {
    machine_.widen(row_of(pre_, backward_.grad_y).block(token, columns), {grad_y});
    if (previous_ == nullptr)
      return machine_.widen(streams_of(pre_, pre_.x).block(token, columns), x);
    const auto x_new = array_of(OutputPtr{rounded_}, pre_.dtype, pre_.streams, columns.count);
    post_columns(machine_, *previous_, token, columns, x_new.rows(0, {}));
    machine_.widen(x_new.block(0, {0, columns.count}), x);
  }

  // The output norm's input and weight, from what `read` gave.
  void read_norm(Columns columns, Tile x, const float* gate) {
    const auto rounded = array_of(OutputPtr{rounded_}, pre_.dtype, 1, columns.count);
    machine_.combine({sources_of(x, pre_.streams), rounded.rows(0, {}), columns.count, gate});
    machine_.widen(rounded.block(0, {0, columns.count}), {y});
    machine_.widen(
        array_of(pre_.norm_weight, pre_.norm_weight_dtype(), 1, pre_.width).block(0, columns),
        {weight});
  }

  // After `read_norm`.
  void undo_norm(const NormBackward<float>& norm, int count, float* grad_y) const {
    for (int i = 0; i < count; ++i) grad_y[i] = norm.grad_y(y[i], weight[i], grad_y[i]);
  }

  alignas(64) float y[kTileColumns];
  alignas(64) float weight[kTileColumns];

 private:
  alignas(64) std::byte rounded_[kMaxStreams * kTileColumns * sizeof(float)];
  const Machine& machine_;
  const PreBackwardParams& backward_;
  const PreParams& pre_;
  const PostParams* previous_;
};

// The first pass, by tokens. It also writes the gradients of `scale`, `base` and a given gate.
void coefficients_pass(const Machine& machine, const PreBackwardParams& backward,
                       const PostParams* previous, TokenGrads* coefficient_grads);

}  // namespace hyperfuse::mhc::cpu
