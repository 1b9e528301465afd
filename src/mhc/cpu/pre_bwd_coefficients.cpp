// The first pass of the step's backward: through the output norm and the coefficients.
#include <memory>

#include "mhc/cpu/pre_bwd.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

constexpr int kGroupTokens = 16;  // They fill Sinkhorn's lanes.

struct alignas(64) Staged {
  float x[kMaxStreams * kSlicePitch];
  float grad_y[kSlice];
  float logits[kGroupTokens * kMaxStreams * kMaxStreams];
};

class AdjointFinder {
 public:
  AdjointFinder(const Machine& machine, const StepBackward& backward, const Mix* previous)
      : columns_(machine, backward, previous),
        machine_(machine),
        backward_(backward),
        step_(backward.step),
        slices_{step_.width} {}

  void find(Interval tokens, TokenAdjoint* adjoints, const Parts<float>& terms) {
    const int n = step_.streams;
    undo_sinkhorn(tokens);
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      TokenAdjoint& adjoint = *std::construct_at(adjoints + token);
      const auto logits = logits_of(token);
      float gate[kMaxStreams];
      for (int i = 0; i < n; ++i) gate[i] = logits.gate(token, i);
      if (step_.norm_weight) adjoint.norm = norm_of(token, gate);
      float grad_gate[kMaxStreams];
      find_grad_gate(token, gate, adjoint.norm, grad_gate);
      with_streams(n, [&]<int N>() {
        logits_backward<N, float>(backward_, token, logits, grad_gate,
                                  staged_.logits + (token - tokens.begin) * N * N, adjoint,
                                  terms.at(0, token));
      });
    }
  }

 private:
  Logits<float, float> logits_of(std::int64_t token) const {
    return {step_, step_.streams, backward_.saved.as<float>() + token * sums_stride(step_.streams)};
  }

  // Leaves the gradients of `comb`'s logits in their place.
  void undo_sinkhorn(Interval tokens) {
    if (step_.is_head) return;
    const int n = step_.streams;
    for (int i = 0; i < tokens.size(); ++i) {
      const auto logits = logits_of(tokens.begin + i);
      for (int j = 0; j < n * n; ++j) staged_.logits[i * n * n + j] = logits(2 * n + j);
    }
    machine_.sinkhorn({static_cast<int>(tokens.size()), n, step_.sinkhorn_iters,
                       step_.eps.as<float>(), staged_.logits,
                       backward_.grad_comb.as<float>() + tokens.begin * n * n, staged_.logits});
  }

  int read(std::int64_t token, std::int64_t slice, const float* gate) {
    columns_.read(token, slices_[slice], x_, staged_.grad_y);
    if (step_.norm_weight) columns_.read_norm(slices_[slice], x_, gate);
    return slices_[slice].count;
  }

  NormBackward<float> norm_of(std::int64_t token, const float* gate) {
    double squares = 0;
    double weighted = 0;
    for (std::int64_t slice = 0; slice < slices_.count(); ++slice) {
      const int count = read(token, slice, gate);
      for (int i = 0; i < count; ++i) staged_.grad_y[i] *= columns_.weight[i];
      squares += machine_.dot(columns_.y, columns_.y, count);
      weighted += machine_.dot(columns_.y, staged_.grad_y, count);
    }
    return {step_, static_cast<float>(squares), static_cast<float>(weighted)};
  }

  void find_grad_gate(std::int64_t token, const float* gate,
                      const std::optional<NormBackward<float>>& norm, float* grad_gate) {
    double sums[kMaxStreams] = {};
    for (std::int64_t slice = 0; slice < slices_.count(); ++slice) {
      const int count = read(token, slice, gate);
      if (norm) columns_.undo_norm(*norm, count, staged_.grad_y);
      for (int i = 0; i < step_.streams; ++i) sums[i] += machine_.dot(staged_.grad_y, x_[i], count);
    }
    std::ranges::copy(sums, grad_gate);
  }

  StepColumns columns_;
  const Machine& machine_;
  const StepBackward& backward_;
  const Step& step_;
  Slices slices_;
  Staged& staged_ = thread_memory<Staged>();
  Tile x_{staged_.x, kSlicePitch};
};

}  // namespace

void find_adjoints(const Machine& machine, const StepBackward& backward, const Mix* previous,
                   TokenAdjoint* adjoints) {
  const Step& step = backward.step;
  const Parts<float> terms(1, step.tokens, weight_terms(step.streams));
  for_each_share(
      machine.threads, step.tokens, step.streams * step.width + 1024, [&](Interval share) {
        AdjointFinder finder(machine, backward, previous);
        for (std::int64_t first = share.begin; first < share.end; first += kGroupTokens) {
          finder.find({first, std::min(first + kGroupTokens, share.end)}, adjoints, terms);
        }
      });
  for (int row = 0; row < step.rows(); ++row) {
    backward.grad_base.as<float>()[row] = static_cast<float>(terms.total(0, row));
  }
  for (int part = 0; part < step.scales(); ++part) {
    backward.grad_scale.as<float>()[part] =
        static_cast<float>(terms.total(0, mix_count(step.streams) + part));
  }
}

}  // namespace hyperfuse::mhc::cpu
