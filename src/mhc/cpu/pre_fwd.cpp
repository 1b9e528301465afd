// The step, a block of tokens at a time: a slice of `fn` is read once for the block, and the
// block's streams are still in cache for the collapse.
#include <optional>

#include "mhc/backends.hpp"
#include "mhc/cpu/post.hpp"
#include "mhc/formulas/forward.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

constexpr int kBlockTokens = 32;
constexpr int kMaxSums = sums_stride(kMaxStreams);

struct alignas(64) Staged {
  float x[simd::kMaxDotRows * kSlicePitch];
  float part[kBlockTokens * kMaxSums];
  double totals[kBlockTokens * kMaxSums];
  float sums[kBlockTokens * kMaxSums] = {};
};

class Stepper {
 public:
  Stepper(const Machine& machine, const Step& step)
      : machine_(machine),
        step_(step),
        stride_(sums_stride(step.streams)),
        flat_{step.streams * step.width},
        slices_{step.width} {}

  void run_by_tokens(const Mix* previous) const {
    for_each_share(machine_.threads, step_.tokens, cost_of_token(), [&](Interval share) {
      for_each_block(share, [&](Interval tokens) {
        if (previous != nullptr) mix(*previous, tokens);
        auto& staged = thread_memory<Staged>();
        const std::int64_t count = tokens.size() * stride_;
        std::fill_n(staged.totals, count, 0.0);
        for (std::int64_t slice = 0; slice < flat_.count(); ++slice) {
          project(tokens, slice, staged.part);
          for (int i = 0; i < count; ++i) staged.totals[i] += staged.part[i];
        }
        std::copy_n(staged.totals, count, staged.sums);
        finish(tokens, staged.sums);
      });
    });
  }

  // The same sums, with the threads sharing out `fn`.
  void run_by_slices(const Mix* previous) const {
    if (previous != nullptr) run_now(machine_, *previous);
    const Parts<float> parts(1, flat_.count(), step_.tokens * stride_);
    for_each_slice(machine_, 1, flat_, step_.tokens * step_.rows(), [&](auto /*all*/, auto slice) {
      project({0, step_.tokens}, slice, parts.at(0, slice));
    });
    for_each_share(machine_.threads, step_.tokens, flat_.width, [&](Interval share) {
      for_each_block(share, [&](Interval tokens) {
        float* sums = thread_memory<Staged>().sums;
        for (int i = 0; i < tokens.size() * stride_; ++i) {
          sums[i] = static_cast<float>(parts.total(0, tokens.begin * stride_ + i));
        }
        finish(tokens, sums);
      });
    });
  }

  // Too few to repay each thread's reading all of `fn`.
  bool has_few_tokens() const {
    const int threads = machine_.threads.size();
    return step_.tokens < 2 * simd::kMaxDotRows * threads &&
           flat_.count() >= std::min<std::int64_t>(step_.tokens, threads);
  }

 private:
  std::int64_t cost_of_token() const { return flat_.width * step_.rows() + 1024; }

  static void for_each_block(Interval share, auto body) {
    const std::int64_t blocks = ceil_div(share.size(), kBlockTokens);
    for (std::int64_t block = 0; block < blocks; ++block) {
      const Interval tokens = share_of(share.size(), blocks, block);
      body(Interval{share.begin + tokens.begin, share.begin + tokens.end});
    }
  }

  void mix(const Mix& previous, Interval tokens) const {
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (std::int64_t slice = 0; slice < slices_.count(); ++slice) {
        const Columns columns = slices_[slice];
        mix_columns(machine_, previous, token, columns,
                    streams_of(step_, previous.x_new).rows(token, columns));
      }
    }
  }

  // The tokens' sums over a slice of their n d values.
  void project(Interval tokens, std::int64_t slice, float* sums) const {
    const Columns columns = flat_[slice];
    const Tile x{thread_memory<Staged>().x, kSlicePitch};
    const auto fn = array_of(step_.fn, DType::float32, step_.rows(), flat_.width);
    const auto group_at = [&](std::int64_t first, Columns within) {
      return array_of(step_.x, step_.dtype, 1, flat_.width)
          .block(first, within, std::min<std::int64_t>(tokens.end - first, machine_.dot_rows));
    };
    std::fill_n(sums, tokens.size() * stride_, 0.0F);
    for (std::int64_t first = tokens.begin; first < tokens.end; first += machine_.dot_rows) {
      const simd::Block source = group_at(first, columns);
      const simd::Block next = first + source.rows < tokens.end
                                   ? group_at(first + source.rows, columns)
                                   : group_at(tokens.begin, flat_[(slice + 1) % flat_.count()]);
      machine_.widen(source, x);
      float* results = sums + (first - tokens.begin) * stride_;
      machine_.dots({x.block(source.rows, columns.count),
                     fn.block(0, columns),
                     results,
                     stride_,
                     {&next, 1}});
      for (int i = 0; i < source.rows; ++i) {
        results[i * stride_ + mix_count(step_.streams)] = machine_.dot(x[i], x[i], columns.count);
      }
    }
  }

  void finish(Interval tokens, const float* sums) const {
    const int n = step_.streams;
    if (step_.saved) {
      std::copy_n(sums, tokens.size() * stride_, step_.saved.as<float>() + tokens.begin * stride_);
    }
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token, sums += stride_) {
      const Logits<float, double, float> logits(step_, n, sums);
      float gate[kMaxStreams];
      for (int i = 0; i < n; ++i) gate[i] = static_cast<float>(logits.gate(token, i));
      machine_.combine({streams_of(step_, step_.x).rows(token, {}),
                        row_of(step_, step_.y).rows(token, {}), step_.width, gate});
      if (step_.norm_weight) normalise(token);
      if (!step_.is_head) write_all_but_sinkhorn(token, logits);
    }
    if (step_.is_head) return;
    float* comb = step_.comb.as<float>() + tokens.begin * n * n;
    machine_.sinkhorn({static_cast<int>(tokens.size()), n, step_.sinkhorn_iters,
                       step_.eps.as<float>(), comb, nullptr, comb});
  }

  void write_all_but_sinkhorn(std::int64_t token,
                              const Logits<float, double, float>& logits) const {
    const int n = step_.streams;
    for (int j = 0; j < n; ++j) {
      if (step_.next_gate) {
        step_.next_gate.as<float>()[token * n + j] =
            static_cast<float>(gate_of(logits(j), step_.eps));
      }
      step_.post.as<float>()[token * n + j] =
          static_cast<float>(post_of(logits(n + j), step_.post_mult));
      for (int i = j * n; i < (j + 1) * n; ++i) {
        step_.comb.as<float>()[token * n * n + i] = static_cast<float>(logits(2 * n + i));
      }
    }
  }

  void normalise(std::int64_t token) const {
    const auto result = row_of(step_, step_.y);
    alignas(64) float y[kSlice];
    alignas(64) float weight[kSlice];
    double squares = 0;
    for (std::int64_t slice = 0; slice < slices_.count(); ++slice) {
      machine_.widen(result.block(token, slices_[slice]), {y});
      squares += machine_.dot(y, y, slices_[slice].count);
    }
    const auto factor = static_cast<float>(inverse_rms(squares, step_.width, step_.out_norm_eps));
    for (std::int64_t slice = 0; slice < slices_.count(); ++slice) {
      const Columns columns = slices_[slice];
      machine_.widen(result.block(token, columns), {y});
      machine_.widen(norm_weight_of(step_, columns), {weight});
      for (int i = 0; i < columns.count; ++i) y[i] = normalised(y[i], factor, weight[i]);
      machine_.narrow({y}, 1, columns.count, 1, result.at(token, 0, columns.first), step_.dtype, 0);
    }
  }

  const Machine& machine_;
  const Step& step_;
  int stride_;
  Slices flat_, slices_;  // Of n d, and of d.
};

}  // namespace

void run(const Step& step, Call& call, const Mix* previous) {
  const std::optional<Mix> copy = previous != nullptr ? std::optional(*previous) : std::nullopt;
  simd::enqueue(call, [step, copy](const Machine& machine) {
    const Stepper stepper(machine, step);
    const Mix* mix = copy ? &*copy : nullptr;
    stepper.has_few_tokens() ? stepper.run_by_slices(mix) : stepper.run_by_tokens(mix);
  });
}

}  // namespace hyperfuse::mhc::cpu
