#include "mhc/cpu/post.hpp"

#include "mhc/backends.hpp"
#include "mhc/formulas/backward.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

// [n + 1, n]: `post` for h, then `comb` for the streams.
struct Weights {
  float values[(kMaxStreams + 1) * kMaxStreams];

  Weights(const Mix& mix, std::int64_t token) {
    const int n = mix.streams;
    std::copy_n(mix.post.as<float>() + token * n, n, values);
    std::copy_n(mix.comb.as<float>() + token * n * n, n * n, values + n);
  }
};

struct alignas(64) Staged {
  float sources[(kMaxStreams + 1) * kSlicePitch];
  float grad_x_new[kMaxStreams * kSlicePitch];
};

}  // namespace

void mix_columns(const Machine& machine, const Mix& mix, std::int64_t token, Columns columns,
                 const simd::Targets& x_new) {
  const Weights weights(mix, token);
  const simd::Sources h = row_of(mix, mix.h).rows(token, columns);
  machine.combine({.sources = streams_of(mix, mix.x).rows(token, columns).after(h),
                   .targets = x_new,
                   .width = columns.count,
                   .weights = weights.values,
                   .source_step = mix.streams});
}

void run_now(const Machine& machine, const Mix& mix) {
  const Slices slices{mix.width};
  for_each_slice(machine, mix.tokens, slices, 2 * mix.streams + 1, [&](auto token, auto slice) {
    const Columns columns = slices[slice];
    mix_columns(machine, mix, token, columns, streams_of(mix, mix.x_new).rows(token, columns));
  });
}

MixGradients::MixGradients(const Machine& machine, const MixBackward& backward, Slices slices)
    : machine_(machine),
      backward_(backward),
      slices_(slices),
      grad_weights_(backward.mix.tokens, slices.count(),
                    (backward.mix.streams + 1) * backward.mix.streams) {}

void MixGradients::take(std::int64_t token, std::int64_t slice, Tile grad_x_new) const {
  const Mix& mix = backward_.mix;
  const int n = mix.streams;
  const Columns columns = slices_[slice];
  const Tile sources{thread_memory<Staged>().sources, simd::pitch_for(columns.count)};
  machine_.widen(row_of(mix, mix.h).block(token, columns), sources);
  machine_.widen(streams_of(mix, mix.x).block(token, columns), sources.from_row(1));
  machine_.dots({grad_x_new.block(n, columns.count), sources.block(n + 1, columns.count),
                 grad_weights_.at(token, slice), n + 1});
  const Weights weights(mix, token);
  const simd::Targets grad_h = row_of(mix, backward_.grad_h).rows(token, columns);
  machine_.combine({.sources = sources_of(grad_x_new, n),
                    .targets = streams_of(mix, backward_.grad_x).rows(token, columns).after(grad_h),
                    .width = columns.count,
                    .weights = weights.values,
                    .target_step = n});
}

void MixGradients::finish() const {
  const int n = backward_.mix.streams;
  for_each_share(machine_.threads, backward_.mix.tokens, n * n * slices_.count(),
                 [&](Interval tokens) {
                   for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
                     for (int i = 0; i < n * (n + 1); ++i) {
                       grad_weight_at<float>(backward_, token, i % (n + 1), i / (n + 1)) =
                           static_cast<float>(grad_weights_.total(token, i));
                     }
                   }
                 });
}

void run(const Mix& mix, Call& call) {
  simd::enqueue(call, [mix](const Machine& machine) { run_now(machine, mix); });
}

void run(const MixBackward& backward, Call& call) {
  simd::enqueue(call, [backward](const Machine& machine) {
    const Mix& mix = backward.mix;
    const Slices slices{mix.width, kSlice / 2};
    const MixGradients gradients(machine, backward, slices);
    for_each_slice(machine, mix.tokens, slices, 3 * mix.streams + 2, [&](auto token, auto slice) {
      const Tile grad_x_new{thread_memory<Staged>().grad_x_new, simd::pitch_for(slices.size)};
      machine.widen(streams_of(mix, backward.grad_x_new).block(token, slices[slice]), grad_x_new);
      gradients.take(token, slice, grad_x_new);
    });
    gradients.finish();
  });
}

}  // namespace hyperfuse::mhc::cpu
