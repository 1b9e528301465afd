// `pre`, a block of tokens at a time: each tile of `fn` is read once for the block, and the block's
// streams are still in cache for the collapse.
#include <optional>

#include "mhc/post/cpu.hpp"
#include "mhc/pre/formulas/forward.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

constexpr int kBlockTokens = 32;
constexpr int kMaxSums = sums_stride(kMaxStreams);

struct alignas(64) Buffers {
  float x[simd::kMaxDotRows * kTilePitch];
  float part[kBlockTokens * kMaxSums];
  double totals[kBlockTokens * kMaxSums];
  float sums[kBlockTokens * kMaxSums] = {};
};

class PreForward {
 public:
  PreForward(const Machine& machine, const PreParams& pre)
      : machine_(machine),
        pre_(pre),
        stride_(sums_stride(pre.streams)),
        flat_{pre.streams * pre.width},
        tiles_{pre.width} {}

  void run_by_tokens(const PostParams* previous) const {
    parallel_for(machine_.threads, pre_.tokens, cost_of_token(), [&](Range64 range) {
      for_each_block(range, [&](Range64 tokens) {
        if (previous != nullptr) mix(*previous, tokens);
        auto& buffers = thread_memory<Buffers>();
        const std::int64_t count = tokens.size() * stride_;
        std::fill_n(buffers.totals, count, 0.0);
        for (std::int64_t tile = 0; pre_.projects() && tile < flat_.count(); ++tile) {
          project(tokens, tile, buffers.part);
          for (int i = 0; i < count; ++i) buffers.totals[i] += buffers.part[i];
        }
        std::copy_n(buffers.totals, count, buffers.sums);
        finish(tokens, buffers.sums);
      });
    });
  }

  // Split-K: the same sums, with the threads dividing the columns of `fn`.
  void run_split_k(const PostParams* previous) const {
    if (previous != nullptr) run_now(machine_, *previous);
    const Parts<float> parts(1, flat_.count(), pre_.tokens * stride_);
    for_each_tile(machine_, 1, flat_, pre_.tokens * pre_.rows(), [&](auto /*all*/, auto tile) {
      project({0, pre_.tokens}, tile, parts.at(0, tile));
    });
    parallel_for(machine_.threads, pre_.tokens, flat_.width, [&](Range64 range) {
      for_each_block(range, [&](Range64 tokens) {
        float* sums = thread_memory<Buffers>().sums;
        for (int i = 0; i < tokens.size() * stride_; ++i) {
          sums[i] = static_cast<float>(parts.total(0, tokens.begin * stride_ + i));
        }
        finish(tokens, sums);
      });
    });
  }

  // True if there are too few tokens to amortise every thread's reading all of `fn`.
  bool has_few_tokens() const {
    const int threads = machine_.threads.size();
    return pre_.projects() && pre_.tokens < 2 * simd::kMaxDotRows * threads &&
           flat_.count() >= std::min<std::int64_t>(pre_.tokens, threads);
  }

 private:
  std::int64_t cost_of_token() const { return flat_.width * (pre_.rows() + 1) + 1024; }

  static void for_each_block(Range64 range, auto body) {
    const std::int64_t blocks = ceil_div(range.size(), kBlockTokens);
    for (std::int64_t block = 0; block < blocks; ++block) {
      const Range64 tokens = nth_split(range.size(), blocks, block);
      body(Range64{range.begin + tokens.begin, range.begin + tokens.end});
    }
  }

  void mix(const PostParams& previous, Range64 tokens) const {
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (std::int64_t tile = 0; tile < tiles_.count(); ++tile) {
        const Columns columns = tiles_[tile];
        post_columns(machine_, previous, token, columns,
                     streams_of(pre_, previous.x_new).rows(token, columns));
      }
    }
  }

  // The tokens' sums over one tile of their n d values.
  void project(Range64 tokens, std::int64_t tile, float* sums) const {
    const Columns columns = flat_[tile];
    const Tile x{thread_memory<Buffers>().x, kTilePitch};
    const auto fn = array_of(pre_.fn, DType::float32, pre_.rows(), flat_.width);
    const auto group_at = [&](std::int64_t first, Columns within) {
      return array_of(pre_.x, pre_.dtype, 1, flat_.width)
          .block(first, within, std::min<std::int64_t>(tokens.end - first, machine_.dot_rows));
    };
    std::fill_n(sums, tokens.size() * stride_, 0.0F);
    for (std::int64_t first = tokens.begin; first < tokens.end; first += machine_.dot_rows) {
      const simd::Block source = group_at(first, columns);
      const simd::Block next = first + source.rows < tokens.end
                                   ? group_at(first + source.rows, columns)
                                   : group_at(tokens.begin, flat_[(tile + 1) % flat_.count()]);
      machine_.widen(source, x);
      float* results = sums + (first - tokens.begin) * stride_;
      machine_.dots({x.block(source.rows, columns.count),
                     fn.block(0, columns),
                     results,
                     stride_,
                     {&next, 1}});
      for (int i = 0; i < source.rows; ++i) {
        results[i * stride_ + mix_count(pre_.streams)] = machine_.dot(x[i], x[i], columns.count);
      }
    }
  }

  void finish(Range64 tokens, const float* sums) const {
    const int n = pre_.streams;
    if (pre_.saved) {
      std::copy_n(sums, tokens.size() * stride_, pre_.saved.as<float>() + tokens.begin * stride_);
    }
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token, sums += stride_) {
      const Logits<float, double, float> logits(pre_, n, sums);
      float gate[kMaxStreams];
      for (int i = 0; i < n; ++i) gate[i] = static_cast<float>(logits.gate(token, i));
      machine_.combine({streams_of(pre_, pre_.x).rows(token, {}),
                        row_of(pre_, pre_.y).rows(token, {}), pre_.width, gate});
      if (pre_.norm_weight) normalise(token);
      if (pre_.has_post()) write_all_but_sinkhorn(token, logits);
    }
    if (!pre_.has_comb()) return;
    float* comb = pre_.comb.as<float>() + tokens.begin * n * n;
    simd::mhc_kernels(machine_.backend)
        .sinkhorn(
            {static_cast<int>(tokens.size()), n, pre_.iteration<float>(), comb, nullptr, comb});
  }

  void write_all_but_sinkhorn(std::int64_t token,
                              const Logits<float, double, float>& logits) const {
    const int n = pre_.streams;
    for (int j = 0; j < n; ++j) {
      if (pre_.next_gate) {
        pre_.next_gate.as<float>()[token * n + j] =
            static_cast<float>(gate_of(logits(j), pre_.eps));
      }
      pre_.post.as<float>()[token * n + j] = static_cast<float>(post_of(logits(n + j), pre_));
      for (int i = j * n; pre_.has_comb() && i < (j + 1) * n; ++i) {
        pre_.comb.as<float>()[token * n * n + i] = static_cast<float>(logits(2 * n + i));
      }
    }
  }

  void normalise(std::int64_t token) const {
    const auto result = row_of(pre_, pre_.y);
    alignas(64) float y[kTileColumns];
    alignas(64) float weight[kTileColumns];
    double squares = 0;
    for (std::int64_t tile = 0; tile < tiles_.count(); ++tile) {
      machine_.widen(result.block(token, tiles_[tile]), {y});
      squares += machine_.dot(y, y, tiles_[tile].count);
    }
    const auto factor = static_cast<float>(inverse_rms(squares, pre_.width, pre_.out_norm_eps));
    for (std::int64_t tile = 0; tile < tiles_.count(); ++tile) {
      const Columns columns = tiles_[tile];
      machine_.widen(result.block(token, columns), {y});
      machine_.widen(
          array_of(pre_.norm_weight, pre_.norm_weight_dtype(), 1, pre_.width).block(0, columns),
          {weight});
      for (int i = 0; i < columns.count; ++i) y[i] = normalised(y[i], factor, weight[i]);
      machine_.narrow({y}, 1, columns.count, 1, result.at(token, 0, columns.first), pre_.dtype, 0);
    }
  }

  const Machine& machine_;
  const PreParams& pre_;
  int stride_;
  ColumnTiles flat_, tiles_;  // Of n d, and of d.
};

}  // namespace

void run(const PreParams& pre, Call& call, const PostParams* previous) {
  const std::optional<PostParams> copy =
      previous != nullptr ? std::optional(*previous) : std::nullopt;
  simd::enqueue(call, [pre, copy](const Machine& machine) {
    const PreForward forward(machine, pre);
    const PostParams* post_params = copy ? &*copy : nullptr;
    forward.has_few_tokens() ? forward.run_split_k(post_params)
                             : forward.run_by_tokens(post_params);
  });
}

}  // namespace hyperfuse::mhc::cpu
