// The first pass of `pre`'s backward: through the output norm and the coefficients.
#include <memory>

#include "mhc/pre/cpu/pre_bwd.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

constexpr int kGroupTokens = 16;  // One for each SIMD lane of Sinkhorn.

struct alignas(64) Buffers {
  float x[kMaxStreams * kTilePitch];
  float grad_y[kTileColumns];
  float logits[kGroupTokens * kMaxStreams * kMaxStreams];
};

class CoefficientsBackward {
 public:
  CoefficientsBackward(const Machine& machine, const PreBackwardParams& backward,
                       const PostParams* previous)
      : columns_(machine, backward, previous),
        machine_(machine),
        backward_(backward),
        pre_(backward.forward),
        tiles_{pre_.width} {}

  void find(Range64 tokens, TokenGrads* coefficient_grads, const Parts<float>& terms) {
    const int n = pre_.streams;
    undo_sinkhorn(tokens);
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      TokenGrads& token_grads = *std::construct_at(coefficient_grads + token);
      const auto logits = logits_of(token);
      float gate[kMaxStreams];
      for (int i = 0; i < n; ++i) gate[i] = logits.gate(token, i);
      if (pre_.norm_weight) token_grads.norm = norm_of(token, gate);
      float grad_gate[kMaxStreams];
      find_grad_gate(token, gate, token_grads.norm, grad_gate);
      with_streams(n, [&]<int N>() {
        sums_backward<N, float>(backward_, token, logits, grad_gate,
                                buffers_.logits + (token - tokens.begin) * N * N, token_grads,
                                terms.at(0, token));
      });
    }
  }

 private:
  Logits<float, float> logits_of(std::int64_t token) const {
    return {pre_, pre_.streams, backward_.saved.as<float>() + token * sums_stride(pre_.streams)};
  }

  // Replaces the logits of `comb` with their gradients.
  void undo_sinkhorn(Range64 tokens) {
    if (!pre_.has_comb()) return;
    const int n = pre_.streams;
    for (int i = 0; i < tokens.size(); ++i) {
      const auto logits = logits_of(tokens.begin + i);
      for (int j = 0; j < n * n; ++j) buffers_.logits[i * n * n + j] = logits(2 * n + j);
    }
    simd::mhc_kernels(machine_.backend)
        .sinkhorn({static_cast<int>(tokens.size()), n, pre_.iteration<float>(), buffers_.logits,
                   backward_.grad_comb.as<float>() + tokens.begin * n * n, buffers_.logits});
  }

  int read(std::int64_t token, std::int64_t tile, const float* gate) {
    columns_.read(token, tiles_[tile], x_, buffers_.grad_y);
    if (pre_.norm_weight) columns_.read_norm(tiles_[tile], x_, gate);
    return tiles_[tile].count;
  }

  NormBackward<float> norm_of(std::int64_t token, const float* gate) {
    double squares = 0;
    double weighted = 0;
    for (std::int64_t tile = 0; tile < tiles_.count(); ++tile) {
      const int count = read(token, tile, gate);
      for (int i = 0; i < count; ++i) buffers_.grad_y[i] *= columns_.weight[i];
      squares += machine_.dot(columns_.y, columns_.y, count);
      weighted += machine_.dot(columns_.y, buffers_.grad_y, count);
    }
    return {pre_, static_cast<float>(squares), static_cast<float>(weighted)};
  }

  void find_grad_gate(std::int64_t token, const float* gate,
                      const std::optional<NormBackward<float>>& norm, float* grad_gate) {
    double sums[kMaxStreams] = {};
    for (std::int64_t tile = 0; tile < tiles_.count(); ++tile) {
      const int count = read(token, tile, gate);
      if (norm) columns_.undo_norm(*norm, count, buffers_.grad_y);
      for (int i = 0; i < pre_.streams; ++i) sums[i] += machine_.dot(buffers_.grad_y, x_[i], count);
    }
    std::ranges::copy(sums, grad_gate);
  }

  ColumnReader columns_;
  const Machine& machine_;
  const PreBackwardParams& backward_;
  const PreParams& pre_;
  ColumnTiles tiles_;
  Buffers& buffers_ = thread_memory<Buffers>();
  Tile x_{buffers_.x, kTilePitch};
};

}  // namespace

void coefficients_pass(const Machine& machine, const PreBackwardParams& backward,
                       const PostParams* previous, TokenGrads* coefficient_grads) {
  const PreParams& pre = backward.forward;
  const Parts<float> terms(1, pre.tokens, weight_terms(pre.streams));
  parallel_for(machine.threads, pre.tokens, pre.streams * pre.width + 1024, [&](Range64 range) {
    CoefficientsBackward finder(machine, backward, previous);
    for (std::int64_t first = range.begin; first < range.end; first += kGroupTokens) {
      finder.find({first, std::min(first + kGroupTokens, range.end)}, coefficient_grads, terms);
    }
  });
  for (int row = 0; row < pre.rows(); ++row) {
    backward.grad_base.as<float>()[row] = static_cast<float>(terms.total(0, row));
  }
  for (int part = 0; part < pre.scales; ++part) {
    backward.grad_scale.as<float>()[part] =
        static_cast<float>(terms.total(0, mix_count(pre.streams) + part));
  }
}

}  // namespace hyperfuse::mhc::cpu
